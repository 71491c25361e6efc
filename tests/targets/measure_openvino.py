"""The speeds in docs/reference/figures.md: `python tests/targets/measure_openvino.py --help`.

Each contender has a process of its own, since OpenVINO GenAI pins its own release of OpenVINO. They take turns.
"""

import argparse
import json
import random
import subprocess
import sys
import time
from statistics import median

PROMPT, OUTPUT = 32, 64
CHAT = {"temperature": 0.8, "top_k": 50, "top_p": 0.95, "repetition_penalty": 1.1}


def with_qsample(model, slots, threads):
    from qsample import LLM, SamplingParams

    llm = LLM(model, backend="openvino", slots=slots, threads=threads)

    def generate(prompts):
        params = [SamplingParams(seed=i, max_tokens=OUTPUT, ignore_eos=True, **CHAT) for i in range(len(prompts))]
        return [done.token_ids for done in llm.generate(prompts, params)]

    return generate


def with_genai(model, slots, threads):
    """Its continuous batching, with its defaults: bfloat16 where the CPU has that, and an 8-bit cache."""
    sys.modules["openvino_telemetry"] = None
    import numpy as np
    import openvino as ov
    import openvino_genai as genai

    scheduler = genai.SchedulerConfig()
    scheduler.max_num_batched_tokens = 512
    pipeline = genai.ContinuousBatchingPipeline(model, scheduler, "CPU", {"INFERENCE_NUM_THREADS": threads})
    config = genai.GenerationConfig(do_sample=True, max_new_tokens=OUTPUT, ignore_eos=True, **CHAT)

    def generate(prompts):
        results = pipeline.generate([ov.Tensor(np.array([ids], np.int64)) for ids in prompts], [config] * len(prompts))
        return [result.m_generation_ids[0] for result in results]

    return generate


def contend(kind, model, slots, threads):
    """Answer each line of prompts with the seconds that they took: on the clock, and of CPU."""
    generate = {"qsample": with_qsample, "genai": with_genai}[kind](model, int(slots), int(threads))
    for line in sys.stdin:
        start, cpu = time.perf_counter(), time.process_time()
        outputs = generate(json.loads(line))
        seconds = {"clock": time.perf_counter() - start, "cpu": time.process_time() - cpu}
        assert [len(tokens) for tokens in outputs] == [OUTPUT] * int(slots)
        print(json.dumps(seconds), flush=True)


def interleave(commands, slots, arguments):
    """Each contender's tokens a second in each round, after one round to warm up."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    children = {
        name: subprocess.Popen(
            [python, __file__, "--contend", kind, model, str(slots), str(arguments.threads)], **pipes
        )
        for name, (python, kind, model) in commands.items()
    }
    names, rates, draw = list(commands), {name: [] for name in commands}, random.Random(0)
    for turn in range(1 + arguments.rounds):
        prompts = [[draw.randrange(100, 30_000) for _ in range(PROMPT)] for _ in range(slots)]
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            time.sleep(0.1)  # for the last one's threads to stop spinning
            print(json.dumps(prompts), file=children[name].stdin, flush=True)
            rates[name].append(slots * OUTPUT / json.loads(children[name].stdout.readline())[arguments.time])
    for child in children.values():
        child.communicate()
    return {name: own[1:] for name, own in rates.items()}


def main():
    parser = argparse.ArgumentParser(description="Ratios are the first bundle's speed over each other contender's.")
    parser.add_argument("bundles", nargs="+", help="exported with --target openvino")
    parser.add_argument("--genai", required=True, help="the model from `optimum-cli export openvino`")
    parser.add_argument("--genai-python", default=sys.executable, help="a Python that has openvino-genai")
    parser.add_argument("--slots", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--time", choices=["clock", "cpu"], default="clock", help="cpu suits a busy machine")
    arguments = parser.parse_args()
    commands = {bundle: (sys.executable, "qsample", bundle) for bundle in arguments.bundles}
    commands["OpenVINO GenAI"] = (arguments.genai_python, "genai", arguments.genai)
    for slots in arguments.slots:
        rates = interleave(commands, slots, arguments)
        for name, own in rates.items():
            ratios = [first / rate for first, rate in zip(rates[arguments.bundles[0]], own, strict=True)]
            spread = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            print(f"{slots:3} slots {median(own):7.1f} tokens/s  ratio {spread}  {name}", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--contend"]:
        contend(*sys.argv[2:])
    else:
        main()
