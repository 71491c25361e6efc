"""Every pair of option values that may go together is exported and run in some bundle."""

import itertools
import random

import pytest

from qsample import LLM, QsampleError, SamplingParams, export
from qsample.options import check_combination, read_options

CHOICES = {
    "target": [("portable", "onnxruntime"), "portable", "onnxruntime"],
    "dtype": ["float32", "float16", "bfloat16"],
    "quantize": [None, "int8", "int4", "fp8"],
    "coarse_head": [False, True],
    "speculative_tokens": [0, 2],
    "return_probs": [False, True],
    "no_control_flow": [False, True],
    "opset": [24, 18],
    "batch_size": [None, 2],
    "prefill_length": [None, 8],
}


def is_allowed(options):
    try:
        check_combination(read_options(options))
    except ValueError:
        return False
    return True


def pairwise():
    """Greedily: the combination that has the most pairs still to be covered, until there are none."""
    every = (dict(zip(CHOICES, values, strict=True)) for values in itertools.product(*CHOICES.values()))
    candidates = [
        (options, set(itertools.combinations(options.items(), 2))) for options in every if is_allowed(options)
    ]
    random.Random(0).shuffle(candidates)
    uncovered = set().union(*(pairs for _, pairs in candidates))
    while uncovered:
        options, pairs = max(candidates, key=lambda candidate: len(candidate[1] & uncovered))
        uncovered -= pairs
        yield options


def describe(options):
    return " ".join(f"{name}={value}" for name, value in options.items() if value != CHOICES[name][0]) or "plain"


@pytest.mark.parametrize("options", list(pairwise()), ids=describe)
def test_a_combination_exports_and_generates(checkpoint, tmp_path, options):
    """The export has compared each graph with the source. The scripted model's text is known, whatever the rounding."""
    calibration = "none" if options["quantize"] in ("int8", "int4") else None
    out = export(checkpoint("scripted"), tmp_path / "out", calibration=calibration, **options)
    speculate = "lookup" if options["speculative_tokens"] else None
    if (options["target"], options["dtype"]) == ("portable", "bfloat16"):  # for accelerators, and for OpenVINO
        with pytest.raises(QsampleError, match="--target onnxruntime"):
            LLM(out)
        return
    prompts = [[4], [3] * 11 + [7], [6] * 3]
    done = LLM(out, slots=2, speculate=speculate).generate(prompts, SamplingParams(max_tokens=6))
    assert [each.token_ids for each in done] == [[5, 9], [10, 11, 12, 3, 3, 3], [3] * 6]
