"""Sampling parameters, validated on the host before a request gets a slot. `sampling.py` declares them."""

# ruff: noqa: F401
from qsample.params.built_in import BUILT_IN, LOOKING_BACK, NEUTRAL_BUILT_IN, in_use
from qsample.params.checks import check_choice, check_int, check_list, unknown_name
from qsample.params.merging import updated, with_defaults
from qsample.params.ports import BUILT_IN_PORTS, PORTS, check_extra, check_ports, port_values
from qsample.params.sampling import BIAS_AXIS, GRAMMARS, PARAMETERS, STOP_AXIS, VOCAB_AXIS, SamplingParams

NAMES = tuple(PARAMETERS)
# The parameters that a checkpoint or a recipe may give a default.
DEFAULT_NAMES = tuple(name for name in NAMES if PARAMETERS[name].from_checkpoint)
# The values that override a checkpoint's temperature, filters and penalties.
NEUTRAL_DEFAULTS = {
    name: PARAMETERS[name].neutral
    for name in DEFAULT_NAMES
    if PARAMETERS[name].neutral is not None and name not in NEUTRAL_BUILT_IN
}
# transformers' name for each parameter that it names differently.
TRANSFORMERS_NAMES = {name: each.transformers_name for name, each in PARAMETERS.items() if each.transformers_name}


def grammar_field(params: SamplingParams) -> str | None:
    return next((name for name in GRAMMARS if getattr(params, name) is not None), None)


# The parameters that a speech model takes. The rest concern a text's end, its constraints or its reports.
SPEECH_NAMES = (
    *("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("seed", "max_tokens", "logit_bias"),
)
