"""Decoding after a long prompt, against the peers: python -m tests.bench.measure_long BUNDLE [TOKENS].

`qsample bench --suite long` reads a new prompt in every round, which takes a large model's peers most of an hour on two
cores. Here each contender reads one prompt, and they then take turns at decoding on from it.
"""

import sys
import time
from statistics import median

from qsample import SamplingParams
from qsample.bench import models, with_genai, with_llama_cpp
from qsample.bench.harness import Load
from qsample.bench.with_qsample import QsampleGenerator

ROUNDS, STEPS, THREADS = 9, 8, 2


def ours(model, work):
    runner = QsampleGenerator(model.bundle, 1, THREADS).llm._runner
    params = SamplingParams(seed=0, max_tokens=work.new_tokens[0], ignore_eos=True, **work.settings._asdict())
    (job,), engine = runner.jobs(work.prompts[0], params), runner.worker.engine
    engine.add(job.request)
    while not job.request.generated:
        engine.step(lambda _: None)
    return lambda: engine.step(lambda _: None)


def genai(model, work):
    loaded = with_genai._load(models.fastest_genai_model(model), THREADS)
    generator = with_genai._start(loaded, work.prompts, work.new_tokens[0], work.settings)
    generator.generate_next_token()
    return lambda _keep_alive=loaded: generator.generate_next_token()


def llama_cpp(model, work, flash):
    own = with_llama_cpp.LlamaCppGenerator(models.gguf_model(model), 1, THREADS)
    own.open(work, flash)
    chain = with_llama_cpp._chain(work.settings, own.vocab, 0, work.prompts[0])
    sequence = with_llama_cpp._Sequence(chain, work.prompts[0], 0)

    def step():
        token = own.api.llama_sampler_sample(chain, own.context, own._decode({0: sequence})[0])
        sequence.position += len(sequence.pending)
        sequence.pending = [token]

    step()
    return step


def rate(step):
    time.sleep(0.3)  # for the last contender's threads to stop spinning
    step()
    start = time.perf_counter()
    for _ in range(STEPS):
        step()
    return STEPS / (time.perf_counter() - start)


if __name__ == "__main__":
    (model,), length = models.resolve(sys.argv[1], ()), int(sys.argv[2]) if sys.argv[2:] else 6000
    work = Load.even(1, length, ROUNDS * (STEPS + 1) + 2).work(40_000, 0)
    steps = {"onnxruntime-genai": genai(model, work), "qsample": ours(model, work)}
    steps |= {f"llama.cpp, flash attention {flash}": llama_cpp(model, work, flash) for flash in (True, False)}
    rounds = [{name: rate(step) for name, step in steps.items()} for _ in range(ROUNDS)]
    for name in steps:
        ratios = [each["qsample"] / each[name] for each in rounds]
        speed = median(each[name] for each in rounds)
        print(f"{name}: {speed:.2f} tokens/s; {median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})")
