"""Compare distributions with llama.cpp's samplers: python -m tests.processors.compare_llama_cpp VOCABULARY

It needs llama-cpp-python, whose source has the VOCABULARY, vendor/llama.cpp/models/ggml-vocab-gpt-2.gguf.
"""

import ctypes
import sys
import tempfile
from unittest.mock import patch

import llama_cpp as theirs
import numpy as np
import torch
import transformers
from scipy import special

from qsample import LogitsSampler, SamplingParams, export_sampler
from qsample.exporter.cache_type import PROSE
from qsample.runtime import logits_sampler
from qsample.runtime.breakers import Breakers
from qsample.runtime.preparation import Preparation
from qsample.store.locate import locate

VOCAB = 50257
USUAL = ("\n", ":", '"', "*")
DIALOGUE = 'Seraphina said: "the old road is long"\nBob and Seraphina walk the old road, and the old road is long. '
CASES = {
    "repeat_last_n": {
        "repeat_last_n": 64,
        "repetition_penalty": 1.3,
        "presence_penalty": 0.3,
        "frequency_penalty": 0.2,
    },
    "DRY": {"dry_multiplier": 0.8},
    "DRY, window": {"dry_multiplier": 2, "dry_base": 1.2, "dry_allowed_length": 1, "dry_penalty_last_n": 50},
    "DRY, long breakers": {"dry_multiplier": 0.8, "dry_sequence_breakers": ("Seraphina", "old road")},
    "top_n_sigma": {"top_n_sigma": 1.0, "temperature": 1.5},
    "XTC": {"xtc_probability": 1, "xtc_threshold": 0.05, "temperature": 0.7, "top_k": 40},
    "XTC, greedy": {"xtc_probability": 1, "temperature": 0, "top_k": 40, "top_p": 0.95, "min_p": 0.05},
    "all": {"repeat_last_n": 64, "repetition_penalty": 1.1, "dry_multiplier": 0.8, "top_n_sigma": 2, "top_k": 40}
    | {"top_p": 0.95, "min_p": 0.02, "xtc_probability": 1},
}


def their_chain(vocabulary, case):
    """In llama.cpp's default order."""
    words = [word.encode() for word in case.get("dry_sequence_breakers", USUAL)]
    penalties = case.get("repetition_penalty", 1), case.get("frequency_penalty", 0), case.get("presence_penalty", 0)
    dry = [case.get(f"dry_{name}", x) for name, x in (("multiplier", 0), ("base", 1.75), ("allowed_length", 2))]
    dry += [case.get("dry_penalty_last_n", 4096), (ctypes.c_char_p * len(words))(*words), len(words)]
    chain = theirs.llama_sampler_chain_init(theirs.llama_sampler_chain_default_params())
    for each in (
        theirs.llama_sampler_init_penalties(VOCAB, case.get("repeat_last_n", 0), *penalties),
        theirs.llama_sampler_init_dry(vocabulary, *dry),
        theirs.llama_sampler_init_top_n_sigma(case.get("top_n_sigma", -1)),
        theirs.llama_sampler_init_top_k(case.get("top_k", 0)),
        theirs.llama_sampler_init_top_p(case.get("top_p", 1), 0),
        theirs.llama_sampler_init_min_p(case.get("min_p", 0), 0),
        theirs.llama_sampler_init_xtc(case.get("xtc_probability", 0), case.get("xtc_threshold", 0.1), 0, 0),
        theirs.llama_sampler_init_temp(case.get("temperature", 1)),
    ):
        theirs.llama_sampler_chain_add(chain, each)
    return chain


def their_distribution(chain, logits):
    entries = np.zeros(VOCAB, [("id", "i4"), ("logit", "f4"), ("p", "f4")])
    entries["id"], entries["logit"] = np.arange(VOCAB), logits
    array = theirs.llama_token_data_array(entries.ctypes.data_as(theirs.llama_token_data_p), VOCAB, -1, False)
    theirs.llama_sampler_apply(chain, ctypes.byref(array))
    left = np.frombuffer(ctypes.string_at(array.data, array.size * entries.itemsize), entries.dtype)
    return np.bincount(left["id"], special.softmax(left["logit"].astype(float)), VOCAB)


def main(path, folder):
    settings = theirs.llama_model_default_params()
    settings.vocab_only = True
    vocabulary = theirs.llama_model_get_vocab(theirs.llama_model_load_from_file(path.encode(), settings))
    preparation = Preparation(locate("distilgpt2"))
    ids = preparation.encode(PROSE.read_text("utf-8")[:400] + DIALOGUE * 3 + PROSE.read_text("utf-8")[:400])
    with torch.no_grad():
        logits = transformers.AutoModelForCausalLM.from_pretrained("distilgpt2")(torch.tensor([ids])).logits[0].numpy()
    sampler = LogitsSampler(export_sampler(VOCAB, folder, return_probs=True))

    for name, case in CASES.items():
        chain, distances, changed = their_chain(vocabulary, case), [], 0
        breakers = Breakers(case.get("dry_sequence_breakers", USUAL), preparation.spelling, VOCAB)
        for end, token in enumerate(ids, 1):
            theirs.llama_sampler_accept(chain, token)
            with patch.multiple(logits_sampler, words_of=lambda *_, **__: USUAL, Breakers=lambda *_: breakers):  # noqa: B023
                sampler.admit(0, SamplingParams(**case), ids[:end])  # with the breakers that a model's bundle has
            sampler.step(logits[None, end - 1])
            expected = their_distribution(chain, logits[end - 1])
            distances.append(np.abs(sampler.outputs["probs"][0, 0] - expected).sum() / 2)
            changed += np.abs(special.softmax(logits[end - 1]) - expected).sum() / 2 > 0.01
        differing = sum(each > 1e-4 for each in distances)
        print(f"{name}: changes {changed} of {len(ids)} positions; {differing} differ, by at most {max(distances):.1e}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], scratch)
