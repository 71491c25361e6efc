"""NVIDIA's own server on loopback, with real SmolLM2, and NVIDIA's own clients."""

import json
import os
import queue
import re
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import time
import venv
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy as np
import pytest

from qsample import LLM, SamplingParams
from qsample.triton.protocol import INPUTS
from tests.server.process import DEADLINE
from tests.triton.test_repository import write

pytestmark = pytest.mark.triton
PROMPTS = [f"{count} facts about the sea, in café French:" for count in range(2, 10)]
SETTINGS = {"temperature": 0.75, "top_p": 0.875, "repetition_penalty": 1.125, "max_tokens": 24}
TYPES = {"STRING": object, "INT32": np.int32, "UINT64": np.uint64, "FP32": np.float32, "BOOL": bool}


def eventually(condition, what):
    end = time.monotonic() + DEADLINE
    while not condition():
        assert time.monotonic() < end, what
        time.sleep(0.05)


def python_with_our_packages(folder):
    """Make an environment with this process's `sys.path`, and return its bin folder.

    Triton 2.51 embeds the first Python on PATH and ignores PYTHONPATH, which is where NumPy 1 comes from.
    """
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    lines = [f"import site; site.addsitedir({os.path.abspath(path)!r})\n" for path in sys.path]
    (packages / "tests.pth").write_text("".join(lines))
    return folder / "bin"


@pytest.fixture(scope="module")
def server(smollm2, tmp_path_factory):
    folder = tmp_path_factory.mktemp("triton")
    assert write("--model", smollm2, "-o", folder / "models", "--threads", 1).exit_code == 0
    home = Path(find_spec("pytriton").origin).parent / "tritonserver"
    backends = shutil.copytree(home / "backends", folder / "backends")
    stub = home / "python_backend_stubs" / sysconfig.get_python_version() / "triton_python_backend_stub"
    (backends / "python" / stub.name).symlink_to(stub)
    with ExitStack() as sockets:
        free = [sockets.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(2)]
    ports = dict(zip(("http", "grpc"), free, strict=True))
    command = [
        home / "bin" / "tritonserver",
        f"--model-repository={folder / 'models'}",
        f"--backend-directory={backends}",
        "--allow-metrics=false",
    ]
    command += [
        flag for kind, port in ports.items() for flag in (f"--{kind}-port={port}", f"--{kind}-address=127.0.0.1")
    ]
    libraries = [sysconfig.get_config_var("LIBDIR"), str(home.parents[1] / "nvidia_pytriton.libs")]
    python = python_with_our_packages(folder / "python")
    paths = {"PATH": f"{python}:{os.environ['PATH']}", "LD_LIBRARY_PATH": ":".join(libraries)}
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | paths, start_new_session=True) as process,
    ):

        def is_ready():
            assert process.poll() is None, (folder / "log").read_text()
            with suppress(httpx.TransportError):
                return httpx.get(
                    f"http://127.0.0.1:{ports['http']}/v2/models/qsample/ready", trust_env=False
                ).is_success

        try:
            eventually(is_ready, "the model never became ready")
            yield SimpleNamespace(**{kind: f"127.0.0.1:{port}" for kind, port in ports.items()})
            process.terminate()
            assert process.wait(DEADLINE) == 0, (folder / "log").read_text()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def llm(smollm2):
    return LLM(smollm2, threads=1)


def over_http(server, route, **fields):
    """Triton's HTTP client has no public method for its own /generate routes."""
    from tritonclient.http import InferenceServerClient

    with InferenceServerClient(server.http, network_timeout=DEADLINE) as client:
        response = client._post(f"v2/models/qsample/{route}", json.dumps(fields), None, None)
        lines = response.read().decode().split("\n")
    return [json.loads(line.removeprefix("data: ")) for line in lines if line]


@contextmanager
def over_grpc(server, **fields):
    """Gives the client, its responses as they come, and the queue that they wait in."""
    from tritonclient import grpc
    from tritonclient.utils import np_to_triton_dtype

    inputs, arrivals = [], queue.SimpleQueue()
    for name, value in fields.items():
        array = np.array([value if isinstance(value, list) else [value]], TYPES[INPUTS[name].type])
        inputs.append(grpc.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array))

    def responses():
        while True:
            result, error = arrivals.get(timeout=DEADLINE)
            if error:
                raise error
            response = result.get_response()
            yield {each.name: result.as_numpy(each.name)[0] for each in response.outputs}
            if response.parameters["triton_final_response"].bool_param:
                return

    with grpc.InferenceServerClient(server.grpc) as client:
        client.start_stream(lambda result, error: arrivals.put((result, error)))
        client.async_stream_infer("qsample", inputs)
        yield SimpleNamespace(client=client, responses=responses(), arrivals=arrivals)


def streamed_over_http(server, **fields):
    return [event["text_output"] for event in over_http(server, "generate_stream", stream=True, **fields)]


def streamed_over_grpc(server, **fields):
    with over_grpc(server, stream=True, **fields) as call:
        return [each["text_output"][0].decode() for each in call.responses]


@pytest.mark.parametrize("streamed", [streamed_over_http, streamed_over_grpc])
def test_eight_at_once_stream_the_librarys_text(server, llm, streamed):
    assert np.__version__.startswith("1.26")
    expected = llm.generate(PROMPTS, [SamplingParams(seed=seed, **SETTINGS) for seed in range(8)])
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda seed: streamed(server, text_input=PROMPTS[seed], seed=seed, **SETTINGS), range(8)))
    assert ["".join(pieces) for pieces in found] == [each.text for each in expected]
    assert max(map(len, found)) > 10


def test_eight_share_the_batch_and_a_cancelled_one_frees_its_slot(server):
    endless = {"max_tokens": 2000, "ignore_eos": True, "stream": True}

    def all_go_on(calls):
        for call in calls:
            waiting = call.arrivals.qsize()
            assert ["finish_reason" in each for each in islice(call.responses, waiting + 3)] == [False] * (waiting + 3)

    with ExitStack() as stack:
        calls = [stack.enter_context(over_grpc(server, text_input=prompt, **endless)) for prompt in PROMPTS]
        for call in calls:
            stack.callback(call.client.stop_stream, cancel_requests=True)
        all_go_on(calls)
        with over_grpc(server, text_input="A ninth", max_tokens=1) as ninth:
            all_go_on(calls)
            assert ninth.arrivals.empty()
            calls[0].client.stop_stream(cancel_requests=True)
            assert next(ninth.responses)["finish_reason"] == [b"length"]
        all_go_on(calls[1:])


def test_the_request_in_the_docs_streams(server):
    page = (Path(__file__).parents[2] / "docs/guide/triton.md").read_text()
    route, body = re.search(r"curl localhost:8000(\S+) -d '(.*)'", page).groups()
    headers = {"Content-Type": "application/x-www-form-urlencoded"}  # as curl sends it
    reply = httpx.post(f"http://{server.http}{route}", content=body, headers=headers, trust_env=False, timeout=DEADLINE)
    assert reply.text.count("text_output") > 2 and '"finish_reason"' in reply.text


def test_messages_words_and_several_sequences(server, llm):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    params = SamplingParams(seed=1, n=2, logprobs=0, stop=["."], bad_words=["Paris"], **SETTINGS)
    given = {"messages": json.dumps(messages), "stop_words": ["."], "bad_words": ["Paris"], "seed": 1, **SETTINGS}
    expected = llm.chat(messages, params)
    with over_grpc(server, num_return_sequences=2, return_log_probs=True, **given) as call:
        (whole,) = call.responses
    assert [text.decode() for text in whole["text_output"]] == [each.text for each in expected]
    assert whole["cum_log_probs"] == pytest.approx([sum(each.logprobs) for each in expected], abs=1e-4)
    assert json.loads(whole["completion"][1])["token_ids"] == expected[1].token_ids
    (reply,) = over_http(server, "generate", **given)
    assert (reply["text_output"], reply["finish_reason"]) == (expected[0].text, expected[0].finish_reason)
    assert "Paris" not in reply["text_output"]


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        ({"text_input": "Hi", "top_p": 2}, "top_p must"),
        ({"text_input": "word " * 9000}, "context of 8192"),
        ({"messages": "[1]"}, "messages"),
        ({"messages": "[]", "chat_options": '{"tool": 1}'}, "tool"),
        ({"text_input": "Hi", "guided_decoding_guide_type": "regex", "guided_decoding_guide": "("}, "regex"),
        ({"max_tokens": 1}, "exactly one"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_fails_alone(server, bad, reason):
    assert reason in over_http(server, "generate", **bad)[0]["error"]
    assert over_http(server, "generate", text_input="Hi", max_tokens=1)[0]["finish_reason"]
