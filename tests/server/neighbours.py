"""How long a two-token request and `/health` wait beside each of the heaviest requests that the server takes.

python -m tests.server.neighbours [BUNDLE]

It starts a server of its own on loopback, with default options and 2 GB of address space. With no bundle it exports a
tiny Llama with a context of 2,048 tokens. It exits with 1 if a request fails, or if either waits for a second.
"""

import json
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from qsample.bundle import Bundle
from qsample.runtime.logprobs import MAX_REPORTED
from tests.server.load import CHAT, TEXT
from tests.server.process import NAME, serving

CAP = 2 * 10**9
LONGEST_SECONDS = 45  # after which the heavy request's caller leaves
LEFT = f"none yet after {LONGEST_SECONDS} s"


def heavy_requests(context):
    rest, endless = context - 48, {"prompt": "a", "max_tokens": context, "ignore_eos": True}
    most = min(128, MAX_REPORTED // (21 * context))
    prompts = [[4 + (row * 7 + at * (row + 1)) % 250 for at in range(rest)] for row in range(128)]
    scored = {"max_tokens": 1, "prompt": prompts[:most]}
    chat = {"messages": [{"role": "user", "content": "a"}], "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    words = [f"{index:04}" * 8 for index in range(4096)]
    yield "128 samples, each a whole context", TEXT, endless | {"n": 128}
    yield "128 streams", TEXT, endless | {"n": 128, "stream": True}
    yield "128 long prompts", TEXT, {"prompt": prompts, "max_tokens": 8}
    yield "the most prompt_logprobs", TEXT, scored | {"prompt_logprobs": 20}
    yield (
        "the most prompt_logprobs, of one prompt",
        TEXT,
        scored | {"prompt": "a" * rest, "n": most, "prompt_logprobs": 20},
    )
    yield "the most echoed logprobs, streamed", TEXT, scored | {"echo": True, "logprobs": 20, "stream": True}
    yield "the most logprobs in a chat", CHAT, chat | {"n": most}
    yield "the most logprobs in a chat, streamed", CHAT, chat | {"n": most, "stream": True}
    yield "beams in every slot, and 31 searches behind them", TEXT, endless | {"prompt": ["a"] * 32, "num_beams": 8}
    stops = [f"{index:02}" * 512 for index in range(64)]
    yield "the most stop strings, streamed", TEXT, endless | {"n": 128, "stop": stops, "stream": True}
    yield "the most bans", TEXT, endless | {"prompt": prompts[:64], "bad_words": words, "no_repeat_ngram_size": 64}
    yield "a grammar", TEXT, {"prompt": "a", "n": 128, "max_tokens": context, "regex": "[a-z ]{1000}([0-9]+ ){200}"}


def read_reply(server, route, body):
    """The status, or LEFT, and how many bytes were read."""
    size, end = 0, time.monotonic() + LONGEST_SECONDS
    data = json.dumps({"model": NAME} | body, separators=(",", ":")).encode()
    with server.send(route, data) as connection:
        connection.settimeout(LONGEST_SECONDS)
        try:
            status = int(connection.recv(12).split()[1])
            while time.monotonic() < end and (chunk := connection.recv(1 << 20)):
                size += len(chunk)
        except TimeoutError:
            return LEFT, size
    return status if time.monotonic() < end else LEFT, size


def seconds_for(ask, *arguments, **named):
    began = time.monotonic()
    ask(*arguments, **named).raise_for_status()
    return time.monotonic() - began


def main(bundle):
    passed, short = True, {"model": NAME, "prompt": "b", "max_tokens": 2, "ignore_eos": True}
    with serving(bundle) as server, ThreadPoolExecutor(1) as pool:
        process = psutil.Process(server.process.pid)
        process.rlimit(psutil.RLIMIT_AS, (CAP, CAP))
        for name, route, body in heavy_requests(Bundle(bundle).manifest.max_context):
            heavy, waits, of_health, resident = pool.submit(read_reply, server, route, body), [], [], 0
            while not (waits and heavy.done()):
                waits.append(seconds_for(server.http.post, TEXT, json=short))
                of_health.append(seconds_for(server.http.get, "/health"))
                resident = max(resident, process.memory_info().rss)
                time.sleep(0.05)
            status, size = heavy.result()
            print(
                f"{name}: status {status}, {size / 2**20:.0f} MiB. The longest of {len(waits)} short requests took "
                f"{max(waits):.2f} s, and /health {max(of_health):.2f} s. Resident: {resident / 2**20:.0f} MiB.",
                flush=True,
            )
            passed = passed and status in (200, LEFT) and max(*waits, *of_health) < 1
    return passed


def tiny_bundle(folder):
    import qsample
    from tests import checkpoints

    checkpoints.save("llama", folder / "checkpoint")
    config = folder / "checkpoint/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 2048}))
    return qsample.export(folder / "checkpoint", folder / "bundle")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not main(sys.argv[1] if sys.argv[1:] else tiny_bundle(Path(scratch))))
