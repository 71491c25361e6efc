"""Generate from a bundle with onnxruntime, tokenizers and numpy alone.

Usage: python generate.py BUNDLE PROMPT [NAME=VALUE ...]      for example: seed=7 temperature=0.8 max_tokens=32
"""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime as ort
from tokenizers import Tokenizer

IDLE = 1  # the status of a row that is still inside its prompt


def generate(bundle, manifest, prompt, *, seed=0, max_tokens=32, graph="portable", **sampling):
    """Yield the ids that follow `prompt`. `sampling` holds graph inputs, such as temperature and top_p."""
    signature, eos = manifest["signature"], manifest["generation"]["eos_token_ids"]
    if not 0 < len(prompt) < manifest["max_context"]:
        raise ValueError(f"the prompt must have 1 to {manifest['max_context'] - 1} tokens, got {len(prompt)}")
    session = ort.InferenceSession(bundle / manifest["graphs"][graph][0], providers=["CPUExecutionProvider"])
    binding = session.io_binding()

    # One slot, with every input neutral. Each piece of state is one buffer, bound as both input and output.
    for port in signature["inputs"] + signature["state"]:
        shape = [axis if isinstance(axis, int) else 1 for axis in port["shape"]]
        value = ort.OrtValue.ortvalue_from_numpy(np.full(shape, port["neutral"], port["dtype"]))
        binding.bind_ortvalue_input(port["name"], value)
        if port["output"]:
            binding.bind_ortvalue_output(port["output"], value)
    token, status = np.zeros((2, 1, 1), np.int32)
    binding.bind_ortvalue_output("tokens", ort.OrtValue.ortvalue_from_numpy(token))
    binding.bind_ortvalue_output("status", ort.OrtValue.ortvalue_from_numpy(status))

    dtypes = {port["name"]: port["dtype"] for port in signature["inputs"]}

    def feed(**values):
        for name, value in values.items():
            if name not in dtypes:
                raise ValueError(f"the graph has no input {name}")
            binding.bind_cpu_input(name, np.array(value, dtypes[name], ndmin=2))

    seed_bytes = list((seed % 2**64).to_bytes(8, "little"))
    feed(prompt_length=len(prompt), seed=seed_bytes, stop_token_ids=eos or [-1], **sampling)

    ids, fed = list(prompt), 0
    while len(ids) < min(len(prompt) + max_tokens, manifest["max_context"]):
        chunk = ids[fed : fed + manifest["max_chunk"]]
        feed(input_ids=chunk, num_tokens=len(chunk), start_position=fed, reset=fed == 0)
        session.run_with_iobinding(binding)
        fed += len(chunk)
        if status.item() == IDLE:
            continue
        if token.item() < 0:
            raise RuntimeError(f"no token could be drawn: status {status.item()}")
        ids.append(token.item())
        yield ids[-1]
        if ids[-1] in eos:
            return


def main(folder, text, *settings):
    bundle = Path(folder)
    manifest = json.loads((bundle / "qsample.json").read_text("utf-8"))
    tokenizer = Tokenizer.from_file(str(bundle / "tokenizer.json"))
    pairs = (setting.split("=", 1) for setting in settings)
    given = {name: value if name == "graph" else json.loads(value) for name, value in pairs}

    prompt = tokenizer.encode(text).ids
    output = list(generate(bundle, manifest, prompt, **manifest["generation"]["defaults"] | given))
    # Decoded behind the prompt, since some tokenizers strip the first space of a text.
    shown = [token for token in output if token not in manifest["generation"]["eos_token_ids"]]
    print(json.dumps({"token_ids": output, "text": tokenizer.decode(prompt + shown)[len(tokenizer.decode(prompt)) :]}))


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
