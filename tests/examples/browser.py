"""The page, served on loopback and used in headless Chromium."""

import contextlib
import functools
import json
import subprocess
import tempfile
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
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield [f"http://127.0.0.1:{server.server_port}/{index}/" for index in range(len(sites))]
        finally:
            server.shutdown()


def programs():
    return {"playwright": str(node_package("playwright-core")), "chromium": program("chromium")}


def drive(script, timeout, **job):
    command, job = [program("node"), Path(__file__).with_name(script)], job | programs() | {"timeout": timeout}
    return json.loads(subprocess.check_output(command, input=json.dumps(job).encode(), timeout=timeout + 30))


@contextlib.contextmanager
def browser(webgpu=False):
    """Start Chromium. The function returns what a bundle's page shows once loaded, and then after each request."""
    job = json.dumps(programs() | {"webgpu": webgpu, "timeout": 300})
    command = [program("node"), Path(__file__).with_name("browser.mjs"), job]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def visit(bundle, requests=()):
            with tempfile.TemporaryDirectory() as folder, serve(Path(folder), [(EXAMPLES / "web", bundle)]) as (url,):
                print(json.dumps({"url": url, "requests": requests}), file=process.stdin, flush=True)
                answer = process.stdout.readline()
            assert answer, "the browser's script has ended"
            return json.loads(answer)

        yield visit


def request(message, settings=None, template=False, **actions):
    fields = {"message": message} | {name: str(value) for name, value in (settings or {}).items()}
    return {"fields": fields, "template": template, **actions}
