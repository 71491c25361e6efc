"""The package as `qsample sdk js` writes it, and Node processes whose functions a test calls."""

import contextlib
import json
import subprocess
from pathlib import Path

from qsample.sdk import js_package, writing
from tests.examples.cases import program, require

HERE = Path(__file__).parent
MODULES = HERE / "node_modules"


class Thrown(Exception):
    """What a script's function threw."""

    def __init__(self, message, code=None, field=None):
        super().__init__(message)
        self.code, self.field = code, field


def node_package(name):
    require((MODULES / name).is_dir(), f"the npm package {name}")
    return MODULES / name


def write_package(folder):
    """Write the package, with the tests' own copy of everything that it could need."""
    writing.write_project(folder, js_package.files())
    (folder / "node_modules").symlink_to(node_package("vite").parent)
    return folder


def install_packed(package, project):
    """Install `npm pack`'s archive in an empty project. What it declares is linked in, so this needs no network."""

    def npm(*arguments):
        return subprocess.check_output([program("npm"), *arguments, "--offline", "--ignore-scripts"], cwd=project)

    project.mkdir()
    (project / "package.json").write_text('{"type": "module"}')
    (archive,) = json.loads(npm("pack", "--json", package))
    declared = [*json.loads((package / "package.json").read_text())["dependencies"], "onnxruntime-node"]
    npm("install", "--no-audit", "--no-fund", archive["filename"], *map(node_package, declared))
    return project


@contextlib.contextmanager
def script(name, *arguments):
    """Start one of this folder's scripts. Gives a function that calls one of its exports, by name."""
    command = [program("node"), HERE / "serve_calls.mjs", HERE / name, *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8") as process:

        def call(function, *values):
            print(json.dumps([function, values], default=str), file=process.stdin, flush=True)
            line = process.stdout.readline()
            assert line, f"{name} has ended"
            answer = json.loads(line)
            if "thrown" in answer:
                raise Thrown(**answer["thrown"])
            return answer.get("value")

        yield call
