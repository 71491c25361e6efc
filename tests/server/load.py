"""Load a server of its own on loopback, and check every reply: `python -m tests.server.load BUNDLE --help`."""

import asyncio
import json
import random
import statistics
import sys
import time
from collections import Counter
from contextlib import closing

import click
import psutil

from qsample import LLM, SamplingParams
from tests.server.process import DEADLINE, NAME, serving

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
CASES = 96
MAX_GROWTH = 0.05  # of resident memory, over the last two thirds of a run of a minute or more
MALFORMED = [
    b"",
    b"[]",
    b'{"model": "%s", "prompt": "a"' % NAME.encode(),
    b'{"prompt": "\xff"}',
    b'{"prompt": ' + b"[" * 5000,
    {"prompt": "\ud800"},
    {"prompt": "a", "temperature": float("nan")},
    {"prompt": "a", "seed": 10**40},
    {"prompt": [10**9]},
    {"prompt": "a", "n": 1000},
    {"prompt": "a", "regex": "("},
    {"prompt": "a", "suffix": "z"},
]


async def call(server, message, leave_after=None):
    """The status and the body. With `leave_after`, hangs up after that many seconds, and may give None."""
    reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
    with closing(writer):
        writer.write(message)
        try:
            data = await asyncio.wait_for(reader.read(), DEADLINE if leave_after is None else leave_after)
        except TimeoutError:
            if leave_after is None:
                raise
            return None
    head, _, body = data.partition(b"\r\n\r\n")
    return int(head.split()[1]), body


def events(body):
    """Each event is a line of its own, whatever HTTP's chunks put around it."""
    *lines, last = (line[6:] for line in body.split(b"\n") if line.startswith(b"data: "))
    if last != b"[DONE]":
        raise ValueError(f"the stream ended with {last!r}")
    return list(map(json.loads, lines))


def texts(body, stream):
    found = {}
    for reply in events(body) if stream else [json.loads(body)]:
        for choice in reply["choices"]:
            text = choice.get("text") or choice.get("message", choice.get("delta", {})).get("content", "")
            found[choice["index"]] = found.get(choice["index"], "") + text
    return [found[index] for index in sorted(found)]


def make_cases(llm):
    """(path, body, expected texts). Every case has its own prompt and seed, so a crossed reply shows."""
    bodies, prompts, params = [], [], []
    for case in range(CASES):
        text = f"Story {case}: " + "once upon a time " * (case % 4)
        sampling = {"seed": 10 * case, "temperature": 0.9, "max_tokens": 8 + case % 17, "n": 1 + (case % 5 == 0)}
        messages = [{"role": "user", "content": text}]
        bodies.append((CHAT, {"messages": messages} | sampling) if case % 2 else (TEXT, {"prompt": text} | sampling))
        prompts.append(llm.chat_prompt(messages) if case % 2 else text)
        params.append(SamplingParams(**sampling))
    done = iter(llm.generate(prompts, params))
    return [(path, body, [next(done).text for _ in range(body["n"])]) for path, body in bodies]


async def one_turn(server, cases, dice):
    """What came of one request. Failures begin with FAILED."""
    (path, body, expected), stream, roll = dice.choice(cases), dice.random() < 0.5, dice.random()
    if roll < 0.1:
        status, _ = await call(server, server.message(TEXT, dice.choice(MALFORMED)))
        return "malformed, refused" if status in (400, 429) else f"FAILED: a malformed request got {status}"
    message = server.message(path, body | {"stream": stream})
    if roll < 0.13:
        answer = await call(server, message[:-5], leave_after=0.01)
    else:
        answer = await call(server, message, leave_after=2 * dice.random() ** 2 if roll < 0.3 else None)
    if answer is None:
        return "disconnected"
    if answer[0] == 429:
        await asyncio.sleep(0.1)
        return "queue full"
    if answer[0] != 200:
        return f"FAILED: status {answer[0]}"
    return "correct" if texts(answer[1], stream) == expected else "FAILED: wrong text"


async def crowd(server, cases, clients, seconds):
    counts, memory, start = Counter(), [], time.monotonic()

    async def client(dice):
        while time.monotonic() < start + seconds:
            try:
                counts[await one_turn(server, cases, dice)] += 1
            except (OSError, ValueError, LookupError) as error:
                counts[f"FAILED: lost reply, {type(error).__name__}"] += 1

    async def watch():
        for _ in range(12):
            await asyncio.sleep(seconds / 12)
            memory.append(psutil.Process(server.process.pid).memory_info().rss / 2**20)
            print(f"{time.monotonic() - start:6.1f} s {counts.total():7} requests {memory[-1]:8.1f} MiB", flush=True)

    await asyncio.gather(watch(), *(client(random.Random(index)) for index in range(clients)))
    return counts, memory


def soak(server, llm, clients, seconds):
    """Returns the counts of outcomes."""
    counts, memory = asyncio.run(crowd(server, make_cases(llm), clients, seconds))
    server.wait_for("queue_depth", 0)
    server.wait_for("live_slots", 0)
    print(f"Every slot is free. {server.metric('choices_total', finish_reason='cancelled'):.0f} choices cancelled.")
    checks = {
        "the server counted a 500": server.metric("requests_total", status="500"),
        "the server logged an error": server.logged(),
        "no reply was checked": not counts["correct"],
        "memory grew": seconds >= 60 and memory[-1] > memory[3] * (1 + MAX_GROWTH),
    }
    counts.update(f"FAILED: {what}" for what, happened in checks.items() if happened)
    print(server.logged(), *(f"{count:7} {outcome}" for outcome, count in counts.most_common()), sep="\n")
    return counts


def throughput(server, llm, clients, rounds, tokens):
    """The ratio in each round of the server's tokens a second to `LLM.generate`'s. A first round warms both up."""
    sampling = {"temperature": 0.8, "top_p": 0.95, "max_tokens": tokens, "ignore_eos": True}

    def direct(prompts):
        params = [SamplingParams(seed=seed, **sampling) for seed in range(len(prompts))]
        return sum(len(done.token_ids) for done in llm.generate(prompts, params))

    async def streamed(prompts):
        common = sampling | {"stream": True, "stream_options": {"include_usage": True}}
        messages = [server.message(TEXT, common | {"prompt": p, "seed": seed}) for seed, p in enumerate(prompts)]
        answers = await asyncio.gather(*(call(server, message) for message in messages))
        return sum(events(body)[-1]["usage"]["completion_tokens"] for _, body in answers)

    dice, ratios = random.Random(0), []
    ways = [("engine", direct), ("server", lambda prompts: asyncio.run(streamed(prompts)))]
    for turn in range(rounds + 1):
        prompts = [f"{dice.getrandbits(48)} is the number of a story. Once upon a time" for _ in range(clients)]
        rates = {}
        for name, way in ways[:: 1 if turn % 2 else -1]:
            time.sleep(0.5)  # the other's threads spin for a while after their last run
            start = time.perf_counter()
            rates[name] = way(prompts) / (time.perf_counter() - start)
        if turn:
            ratios.append(rates["server"] / rates["engine"])
            print(f"engine {rates['engine']:.1f} tokens/s, server {rates['server']:.1f}: {ratios[-1]:.3f}", flush=True)
    print(f"Median ratio {statistics.median(ratios):.3f}, from {min(ratios):.3f} to {max(ratios):.3f}")
    return ratios


@click.command()
@click.argument("bundle")
@click.option("--clients", type=int, help="[default: 200, or 16 with --throughput]")
@click.option("--seconds", default=120.0, show_default=True)
@click.option("--slots", default=16, show_default=True)
@click.option("--threads", type=int, help="[default: one a core]")
@click.option("--throughput", "timed", is_flag=True, help="Compare streaming with LLM.generate instead.")
@click.option("--rounds", default=7, show_default=True, help="With --throughput.")
@click.option("--tokens", default=128, show_default=True, help="With --throughput: for each client in a round.")
def main(bundle, clients, seconds, slots, threads, timed, rounds, tokens):
    llm = LLM(bundle, slots=slots, threads=threads)
    with serving(bundle, "--slots", slots, *(["--threads", threads] if threads else [])) as server:
        if timed:
            throughput(server, llm, clients or 16, rounds, tokens)
        elif any(outcome.startswith("FAILED") for outcome in soak(server, llm, clients or 200, seconds)):
            sys.exit(1)


if __name__ == "__main__":
    main()
