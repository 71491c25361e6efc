"""Every pair of option values that may go together is exported and run in some bundle."""

import itertools

import pytest

from qsample import LLM, QsampleError, SamplingParams, export
from qsample.backends import Setup
from qsample.bundle import Bundle
from qsample.exporter.check import _only
from qsample.exporter.targets import choose_dtype, fit_options, targets_of
from qsample.options import TARGETS, check_combination, read_options
from qsample.runtime.batch import Batch
from qsample.runtime.request import Request

CHOICES = {
    "target": [("portable", "onnxruntime"), *TARGETS],
    "quantize": [None, "int8", "int4", "fp8"],
    "dtype": ["float32", "float16", "bfloat16"],
    "coarse_head": [False, True],
    "sparsity": [None, "2:4"],
    "speculative_tokens": [0, 2],
    "return_probs": [False, True],
    "no_control_flow": [False, True],
    "opset": [24, 18],
    "batch_size": [None, 2],
    "prefill_length": [None, 8],
    "pipeline_parallel": [1, 2],
    "tensor_parallel": [1, 2],
}
PROMPTS = [[4], [3] * 11 + [7], [6] * 3]
REPLIES = [[5, 9], [10, 11, 12, 3, 3, 3], [3] * 6]


def is_allowed(given):
    """Whether the options that are not given yet can be chosen so that the export takes them all."""
    try:
        options = read_options({"quantize": "int8" if given.get("coarse_head") else None} | given)
        check_combination(options)
        choose_dtype(fit_options(options), (), "llama")
    except ValueError:
        return False
    return True


def pairs_of(options):
    return set(map(frozenset, itertools.combinations(options.items(), 2)))


def pairwise():
    """Start from a pair that is not covered yet, and give each other option the value that covers the most."""
    values = [(name, value) for name, each in CHOICES.items() for value in each]
    pairs = [dict(pair) for pair in itertools.combinations(values, 2) if pair[0][0] != pair[1][0]]
    covered = set()
    for options in filter(is_allowed, pairs):
        if pairs_of(options) <= covered:
            continue
        for name in [name for name in CHOICES if name not in options]:
            candidates = filter(is_allowed, (options | {name: value} for value in CHOICES[name]))
            options = max(candidates, key=lambda candidate: len(pairs_of(candidate) - covered))
        covered |= pairs_of(options)
        yield options


def describe(options):
    return " ".join(f"{name}={options[name]}" for name in CHOICES if options[name] != CHOICES[name][0]) or "plain"


def greedy_reply(batch, prompt, length):
    batch.admit(0, Request([], len(prompt), SamplingParams(temperature=0), 0, frozenset(), 0))
    tokens = list(prompt)
    for fed in range(len(prompt) + length - 1):
        drawn = batch.run(range(1), [[tokens[fed]]])["tokens"][0, 0]
        tokens += [int(drawn)] * (fed + 1 == len(tokens))
    return tokens[len(prompt) :]


@pytest.mark.parametrize("options", list(pairwise()), ids=describe)
def test_a_combination_exports_and_generates(checkpoint, tmp_path, options):
    """The export has compared each graph with the source. The scripted model's text is known, whatever the rounding."""
    calibration = "none" if options["quantize"] in ("int8", "int4") else None
    out = Bundle(export(checkpoint("scripted"), tmp_path / "out", calibration=calibration, **options))
    if out.manifest.ranks or options["target"] not in CHOICES["target"][:3]:  # LLM would need Ray, or a device
        for name, target in targets_of(out.manifest.options).items():
            with _only(out, name, target) as alone:
                batch = Batch(target.checked_on, alone, Setup(1, 1, low_memory=True))
                assert [greedy_reply(batch, *each) for each in zip(PROMPTS, map(len, REPLIES), strict=True)] == REPLIES
    elif (options["target"], options["dtype"]) == ("portable", "bfloat16"):  # for accelerators, and for OpenVINO
        with pytest.raises(QsampleError, match="--target onnxruntime"):
            LLM(out.path)
    else:
        llm = LLM(out.path, slots=2, speculate="lookup" if options["speculative_tokens"] else None)
        assert [each.token_ids for each in llm.generate(PROMPTS, SamplingParams(max_tokens=6))] == REPLIES
