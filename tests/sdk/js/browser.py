"""The example page, served on loopback and used in headless Chromium."""

import contextlib
import mimetypes
import subprocess
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

from tests.examples.cases import program

NEUTRAL = {"temperature": 1, "max_tokens": 256, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
NEUTRAL |= {"presence_penalty": 0, "frequency_penalty": 0, "seed": "", "system": "", "template": False}


def build_example(package):
    """Build the page, with its model in reach of a test that needs more of the package than the page uses."""
    with (package / "example" / "page.js").open("a") as page:
        page.write("window.pageModel = () => model;\n")
    subprocess.run([program("npm"), "run", "build-example"], cwd=package, check=True, capture_output=True)
    return package / "example" / "dist"


@dataclass
class Site:
    """What the server has, and how it goes wrong. A test may change these while a page is open."""

    page: Path
    bundle: Path
    has_fallback: bool = False  # whether it answers with index.html for a file that it lacks
    cut: str = ""  # how the name ends of a file whose download breaks off
    absent: str = ""  # likewise, of one that it lacks
    before_worker: str = ""  # a script that runs before the worker's own
    headers: dict[str, str] = field(default_factory=dict)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        site, name = self.server.site, urlsplit(self.path).path[1:] or "index.html"
        path = site.bundle / name.removeprefix("bundle/") if name.startswith("bundle/") else site.page / name
        if not path.is_file() or (site.absent and name.endswith(site.absent)):
            if not site.has_fallback:
                return self.send_error(404)
            path = site.page / "index.html"
        content = site.before_worker.encode() * path.name.startswith("worker") + path.read_bytes()
        self.send_response(200)
        headers = {"Content-Type": mimetypes.guess_type(path)[0] or "application/octet-stream"}
        headers |= {"Content-Length": str(len(content)), "Cache-Control": "max-age=3600"}
        for header in (headers | site.headers).items():
            self.send_header(*header)
        self.end_headers()
        with contextlib.suppress(ConnectionError):  # the page may have seen enough
            return self.wfile.write(content[: len(content) // 2] if site.cut and name.endswith(site.cut) else content)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serve():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class Page:
    """A new tab on `site`, once the model has loaded or failed to. Calling it calls one of Playwright's methods."""

    def __init__(self, call, server, site):
        self.call, self.site, server.site = call, site, site
        call("newPage")
        self("goto", f"http://127.0.0.1:{server.server_port}/")
        self._wait_until_loaded()

    def __call__(self, method, *values):
        return self.call("onPage", method, *values)

    @property
    def shown(self):
        return self.call("shown")

    def reload(self):
        self("reload")
        self._wait_until_loaded()
        return self.shown

    def start_afresh(self, **settings):
        self("evaluate", "document.getElementById('new').click()")
        self.call("fill", NEUTRAL | {name: str(value) if name == "seed" else value for name, value in settings.items()})

    def say(self, message):
        self.call("fill", {"message": message})
        self("press", "#message", "Enter")
        return self.settled()

    def ask(self, message, **settings):
        self.start_afresh(**settings)
        return self.say(message)

    def hold_after(self, steps):
        self("evaluate", f"allowSteps({steps})")

    def settled(self):
        """What the page shows once its reply has ended, or is held."""
        self("waitForFunction", "isHeld() || document.getElementById('send').textContent === 'Send'")
        return self.shown

    def resume(self):
        self.hold_after("Infinity")
        return self.settled()

    def _wait_until_loaded(self):
        self("waitForSelector", "#send:enabled, #error:not(:empty)")
