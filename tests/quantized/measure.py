"""Compare GGUF tokenizers with llama.cpp's own cases, a bundle of each tiny checkpoint with its makers' logits, and
bundles of a real GGUF file with llama.cpp. Run it by hand:

    LLAMA_CPP=/path/to/llama.cpp python -m tests.quantized.measure FOLDER [Q4_0 Q8_0 Q4_K_M]

It needs the extra `bench-llama`. llama.cpp's converter and quantizer write SmolLM2-135M-Instruct into FOLDER.
"""

import os
import sys
import time
from pathlib import Path

import llama_cpp
import numpy as np
import torch

import qsample
from qsample.backends import Setup
from qsample.bundle import Bundle
from qsample.exporter.cache_type import PROSE
from qsample.exporter.checkpoints.gguf.tokenizer import read_tokenizer
from qsample.runtime.batch import Batch
from qsample.runtime.flat_runs import SCORED_LOGITS
from qsample.store.checkpoint import find
from qsample.store.gguf.header import read_file
from qsample.text.tokenizer import Tokenizer
from tests.quantized.stored import divergence, run_bundle
from tests.quantized.write_checkpoints import (
    FLOAT32_CACHE,
    WRITERS,
    WRITTEN,
    convert_to_gguf,
    llama_cpp_logits,
    quantize_gguf,
)


def our_logits(bundle, ids):
    batch = Batch("native", bundle, Setup(1, logits=True))
    chunks = [ids[start : start + 64] for start in range(0, len(ids), 64)]
    return np.concatenate([batch.run(range(1), [x], targets=[x])[SCORED_LOGITS][0].copy() for x in chunks])


def compared(expected, found):
    expected, found = (torch.from_numpy(each).double().log_softmax(-1) for each in (expected, found))
    same, kl = expected.argmax(-1) == found.argmax(-1), (expected.exp() * (expected - found)).sum(-1)
    return f"top token at {same.double().mean():.1%} of {len(same)} positions, mean KL {kl.mean():.4f}"


def measure_model(folder, kind):
    half, path, wide = (folder / f"smollm2-{name}.gguf" for name in ("F16", kind, "widened"))
    if not half.exists():
        convert_to_gguf(find("smollm2").folder, half)
    quantize_gguf(half, path, getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}"))
    quantize_gguf(path, wide, llama_cpp.LLAMA_FTYPE_ALL_F32)
    began = time.perf_counter()
    bundle = Bundle(qsample.export(path, folder / kind))
    print(f"{kind}: exported in {time.perf_counter() - began:.0f} s, {bundle.manifest.weights}")
    size, own = sum(file.stat().st_size for file in bundle.path.iterdir()), path.stat().st_size
    print(f"  the bundle has {size / 1e6:.1f} MB and the file {own / 1e6:.1f} MB: {size / own:.3f} times")

    text = PROSE.read_text()
    ids = llama_cpp.Llama(str(path), vocab_only=True, verbose=False).tokenize(text.encode())
    print(f"  the same token ids: {ids == Tokenizer(bundle).encode(text)}")
    ours, theirs = our_logits(bundle, ids), llama_cpp_logits(path, ids)
    exact = llama_cpp_logits(wide, ids, **FLOAT32_CACHE)
    print(f"  qsample against llama.cpp: {compared(theirs, ours)}")
    print(f"  qsample against llama.cpp on the file widened to float32: {compared(exact, ours)}")
    print(f"  llama.cpp against the same: {compared(exact, theirs)}")


def measure_written(folder):
    for name in WRITERS:
        bundle = Bundle(qsample.export(WRITTEN / name, folder / name))
        found = (f"{divergence(name, run_bundle(bundle, each)):.5f} on {each}" for each in ("native", "onnxruntime"))
        print(f"{name}: mean KL from its makers' logits {', '.join(found)}")


def measure_tokenizers():
    for inputs in sorted((Path(os.environ["LLAMA_CPP"]) / "models").glob("*.gguf.inp")):
        try:
            tokenizer = read_tokenizer(read_file(inputs.with_suffix("")))
        except ValueError as refusal:
            print(f"{inputs.stem}: refused: {refusal}")
            continue
        texts = inputs.read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
        expected = [list(map(int, line.split())) for line in inputs.with_suffix(".out").read_text().splitlines()]
        right = sum(
            tokenizer.encode(x, add_special_tokens=False) == ids for x, ids in zip(texts, expected, strict=True)
        )
        print(f"{inputs.stem}: {right} of {len(texts)} texts")


if __name__ == "__main__":
    measure_tokenizers()
    (place := Path(sys.argv[1]).resolve()).mkdir(exist_ok=True)
    measure_written(place)
    for each in sys.argv[2:] or ["Q4_0"]:
        measure_model(place, each)
