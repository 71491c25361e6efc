import subprocess
from pathlib import Path

import onnxruntime
import pytest
from tokenizers import Tokenizer

from qsample import LLM, SamplingParams, kernels
from tests.checkpoints import PIECES
from tests.examples.cases import EXAMPLES, REQUESTS, TO_EOS, TO_NAN, arguments, program, require

pytestmark = pytest.mark.system

SOURCE = EXAMPLES / "embed_c"
HEADERS = [SOURCE / "build/onnxruntime/include/onnxruntime/core/session", Path("/usr/include/onnxruntime")]


def onnxruntime_headers():
    return require([path for path in HEADERS if (path / "onnxruntime_c_api.h").exists()], "onnxruntime_c_api.h")[0]


def build(folder):
    """Compile the example against the library inside the onnxruntime wheel."""
    headers = onnxruntime_headers()
    require(Path("/usr/include/cjson/cJSON.h").exists(), "cJSON")
    (library,) = (Path(onnxruntime.__file__).parent / "capi").glob("libonnxruntime.so.*")
    link = folder / "libonnxruntime.so.1"  # the name that the loader looks for
    link.symlink_to(library)
    flags = ["-Wall", "-Wextra", "-Werror", "-isystem", headers, link, f"-Wl,-rpath,{folder}", "-lcjson"]
    subprocess.run([program("cc"), SOURCE / "generate.c", *flags, "-o", folder / "generate"], check=True)
    return folder / "generate"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    binary = build(tmp_path_factory.mktemp("c"))
    return lambda *given: subprocess.run([binary, *map(str, given)], capture_output=True, text=True, timeout=120)


def check(run, llm, bundle, prompt, settings, *more):
    (expected,) = llm.generate(prompt, SamplingParams(**settings))
    ids = Tokenizer.from_file(str(bundle / "tokenizer.json")).encode(prompt).ids
    result = run(bundle, *arguments(settings), *more, *ids)
    assert result.returncode == 0, result.stderr
    assert [int(line) for line in result.stdout.split()] == expected.token_ids
    return expected


@pytest.mark.parametrize("name", REQUESTS)
def test_gives_the_tokens_of_llm(run, bundle, llm, name):
    check(run, llm, bundle("llama"), *REQUESTS[name])


@pytest.mark.parametrize("name", REQUESTS)
def test_gives_them_on_the_native_kernels(run, bundle, llm, name):
    check(run, llm, bundle("llama"), *REQUESTS[name], f"kernels={kernels.library()}")


def test_gives_text_to_a_model_that_takes_images(run, vision_bundle):
    folder = vision_bundle("gemma3")
    for more in ([], [f"kernels={kernels.library()}"]):
        check(run, LLM(folder, slots=1), folder, "Once upon", {"seed": 1, "max_tokens": 8}, *more)


def test_takes_the_checkpoints_defaults_and_stops_at_eos(run, bundle):
    scripted = bundle("scripted")
    assert check(run, LLM(scripted, slots=1), scripted, TO_EOS, {}).finish_reason == "stop"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([PIECES.index(TO_NAN)], "status 2"),
        (["seed=1"], "the prompt is empty"),
        (["kernels=missing.so", 3], "missing.so"),
        ([3] * 64, "fewer than 64 tokens"),
        ([len(PIECES)], "no token has the id"),
        (["topp=1", 3], "topp is not among the graph's inputs"),
        (["top_p=high", 3], "not a number: high"),
    ],
)
def test_errors(run, bundle, given, message):
    result = run(bundle("scripted"), *given)
    assert (result.returncode, result.stdout) == (1, "")
    assert message in result.stderr


def test_a_missing_bundle_is_named(run, tmp_path):
    assert run(tmp_path, 3).stderr == f"cannot read {tmp_path}/qsample.json\n"
