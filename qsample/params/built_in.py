"""The built-in processors: the samplers that the native kernels always have, and any other graph only on request."""

from qsample.params.sampling import PARAMETERS, SamplingParams

# Each one's parameters, by the name that `--processor` takes. They run in this order.
BUILT_IN = {
    processor: tuple(name for name, parameter in PARAMETERS.items() if parameter.processor == processor)
    for processor in ("repeat_last_n", "dry", "top_n_sigma", "typical_p", "xtc")
}
LOOKING_BACK = ("repeat_last_n", "dry")  # those that read the sequence's tokens in their order
# The values that switch them all off, whatever the checkpoint's defaults.
NEUTRAL_BUILT_IN = {name: PARAMETERS[name].neutral for names in BUILT_IN.values() for name in names}


def in_use(params: SamplingParams) -> list[str]:
    """The built-in processors that `params` switches on. Clients send all their settings, even for those left off."""
    own = {
        name: each.neutral if (value := getattr(params, name)) is None else value for name, each in PARAMETERS.items()
    }
    is_penalised = own["repetition_penalty"] != 1 or own["presence_penalty"] or own["frequency_penalty"]
    is_on = {
        "repeat_last_n": own["repeat_last_n"] >= 0 and is_penalised,
        "dry": own["dry_multiplier"] > 0 and own["dry_base"] >= 1 and own["dry_penalty_last_n"] != 0,
        "top_n_sigma": own["top_n_sigma"] > 0,
        "typical_p": own["typical_p"] < 1 and own["temperature"] > 0,
        "xtc": own["xtc_probability"] > 0 and own["xtc_threshold"] <= 0.5,
    }
    return [processor for processor in BUILT_IN if is_on[processor]]
