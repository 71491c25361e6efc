"""The package as a user gets it: written by the command, packed, and installed in an empty project."""

import json
import shutil
import subprocess

import pytest
from click.testing import CliRunner
from packaging.version import Version

import qsample
from qsample import SamplingParams
from qsample.cli.sdk import sdk
from tests.examples.cases import CHAT, program
from tests.sdk.js.scripts import HERE, install_packed, node_package


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("written") / "package"
    assert CliRunner().invoke(sdk, ["js", "-o", str(folder)], catch_exceptions=False).exit_code == 0
    return folder


def test_the_tests_run_on_the_versions_that_the_package_asks_for(written):
    package, ours = (json.loads((folder / "package.json").read_text()) for folder in (written, HERE))
    assert package["version"] == Version(qsample.__version__).base_version
    for name, version in (package["dependencies"] | package["peerDependencies"] | package["devDependencies"]).items():
        assert version.removeprefix("^") == ours["dependencies"][name]


@pytest.mark.system
def test_a_typed_program_compiles_and_gives_the_text_of_llm(written, bundle, llm, tmp_path):
    project = install_packed(written, tmp_path / "project")
    shutil.copy(HERE / "consumer.ts", project)
    flags = ["--strict", "--module", "nodenext", "--target", "es2022", "--types", ""]
    subprocess.run(
        [program("node"), node_package("typescript") / "bin" / "tsc", *flags, "consumer.ts"], cwd=project, check=True
    )
    command = [program("node"), "consumer.js", bundle("llama"), json.dumps(CHAT)]
    printed = json.loads(subprocess.check_output(command, cwd=project, timeout=120))

    (done,) = llm.chat([{"role": "user", "content": "Hello"}], SamplingParams(**CHAT))
    assert printed.pop("refused") == ["temperature", "regex", "messages"]
    assert printed == {"text": done.text, "token_ids": done.token_ids, "finish_reason": done.finish_reason}

    (project / "node_modules" / "onnxruntime-node").unlink()
    without_runtime = subprocess.run(command, cwd=project, capture_output=True, text=True, timeout=120)
    assert "Run: npm install --ignore-scripts onnxruntime-node" in without_runtime.stderr
