"""Batch, chat and stream from Python.  Usage: python examples/generate.py [MODEL]"""

import sys

from qsample import LLM, SamplingParams

llm = LLM(sys.argv[1] if len(sys.argv) > 1 else "smollm2", slots=4)

# Every request has its own settings, and they all run in one batch.
settings = [SamplingParams(temperature=0, max_tokens=16), SamplingParams(top_p=0.9, seed=7, max_tokens=16)]
for done in llm.generate(["The capital of France is", "Once upon a time"], settings):
    print(f"{done.text!r} ({done.finish_reason}, seed {done.seed})")

question = llm.chat_prompt([{"role": "user", "content": "Why is the sky blue?"}])
for piece in llm.stream(question, SamplingParams(temperature=0.7, seed=1, max_tokens=32)):
    print(piece, end="", flush=True)
print()
