"""The files of the JavaScript package."""

import json
from pathlib import Path

from packaging.version import Version

import qsample
from qsample.sdk import js_tables
from qsample.sdk.writing import Files, files_in

SOURCES = Path(__file__).with_name("js")


def files() -> Files:
    own = files_in(SOURCES, "*")
    package = json.loads(own["package.json"]) | {"version": Version(qsample.__version__).base_version}
    return {**own, **js_tables.files(), "package.json": f"{json.dumps(package, indent=2)}\n".encode()}
