"""The native CPU kernels: a C library, which `pip install` builds if it finds a compiler."""

import ctypes
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from qsample.errors import QsampleError

DOMAIN = "qsample"
VERSION = "5"  # The version of the operators. A later library runs the graphs of every earlier one.
GROUP = 16  # positions that the key cache keeps together
SEGMENT = 128  # positions that attention takes together. A page is one segment, and a ring is whole segments.
PLAIN = "plain"  # the instruction set of the reference, which is slower than ONNX Runtime's own kernels
NOT_BUILT = "the native kernels were not built: install GCC or Clang, then qsample again"
# The sampler's, in the order of sampler/sampler.c. The inputs come after two tables, and the last is optional. Those
# of processors follow in any order, each at the index that an attribute of its name gives. The last two outputs are
# optional.
SAMPLER_INPUTS = """
    logits token_masks input_ids start_position num_tokens prompt_length reset seed temperature top_k top_p min_p
    repetition_penalty presence_penalty frequency_penalty min_tokens logprobs stop_token_ids logit_bias_ids
    logit_bias_values mask_index repetition_state presence_state frequency_state num_drafts
""".split()  # noqa: SIM905
SAMPLER_OUTPUTS = """
    tokens status token_logprobs top_ids top_logprobs repetition_state_out presence_state_out frequency_state_out
    num_accepted probs token_state_out
""".split()  # noqa: SIM905


@cache
def library() -> Path | None:
    found = find_spec(f"{__name__}.library")
    return Path(found.origin) if found and found.origin else None


def instruction_set() -> str:
    """What a model that is opened now will use."""
    if library() is None:
        raise QsampleError(NOT_BUILT, field="backend")
    ask = ctypes.CDLL(str(library())).qsample_instruction_set
    ask.restype = ctypes.c_char_p
    name = ask()
    if name is None:
        raise QsampleError("QSAMPLE_ISA must be avx512, avx512bw, avx2, neon or plain, and one that this CPU has")
    return str(name.decode())
