"""The page, served on loopback and used in headless Chromium."""

import contextlib
import functools
import json
import subprocess
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.examples.cases import EXAMPLES, node_package, program


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serve(folder, sites):
    """The address of each (page's folder, bundle), laid out in `folder`."""
    node_package("onnxruntime-web")
    for index, (page, bundle) in enumerate(sites):
        site = folder / str(index)
        site.mkdir(parents=True)
        parts = {path.name: path for path in page.iterdir()}
        for name, path in (parts | {"node_modules": EXAMPLES / "web" / "node_modules", "bundle": bundle}).items():
            (site / name).symlink_to(path.absolute())
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(QuietHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield [f"http://127.0.0.1:{server.server_port}/{index}/" for index in range(len(sites))]
        finally:
            server.shutdown()


def drive(script, timeout=300, **job):
    job |= {"playwright": str(node_package("playwright-core")), "chromium": program("chromium"), "timeout": timeout}
    command = [program("node"), Path(__file__).with_name(script)]
    return json.loads(subprocess.check_output(command, input=json.dumps(job).encode(), timeout=timeout + 30))


def browse(folder, *visits, **options):
    """For each (bundle, requests), what the page shows once loaded and then after each request."""
    with serve(folder, [(EXAMPLES / "web", bundle) for bundle, _ in visits]) as urls:
        given = [{"url": url, "requests": requests} for url, (_, requests) in zip(urls, visits, strict=True)]
        return drive("browser.mjs", visits=given, **options)


def request(message, settings=None, template=False, **actions):
    fields = {"message": message} | {name: str(value) for name, value in (settings or {}).items()}
    return {"fields": fields, "template": template, **actions}
