"""Everything in a bundle but the graphs: tokenizer, chat template, generation defaults and licence."""

import re
import shutil
import warnings
from pathlib import Path
from typing import Any

from qsample.bundle import TOKENIZER, Generation, Source
from qsample.bundle.folder import template_file
from qsample.errors import ParameterError, QsampleError
from qsample.params import DEFAULT_NAMES, TRANSFORMERS_NAMES, SamplingParams
from qsample.store.checkpoint import LICENSES, Checkpoint

# transformers' generation settings that change its tokens and that a bundle does not apply, with their neutral values.
_UNSUPPORTED = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences", "length_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("typical_p", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("min_length", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "penalty_alpha"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "diversity_penalty", "token_healing"), 0),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "stop_strings", "sequence_bias"), ()),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "force_words_ids", "max_time", "top_h"), None),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "dola_layers"), None),
}


def write_tokenizer(tokenizer: Any, folder: Path) -> None:
    # As transformers set it up, since it changes what the checkpoint's own file says about BOS and prefix spaces.
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    (folder / TOKENIZER).write_text(tokenizer.backend_tokenizer.to_str(), encoding="utf-8")
    given = tokenizer.chat_template
    templates = given if isinstance(given, dict) else {"default": given} if given else {}
    for name, template in templates.items():
        if re.fullmatch(r"[\w.-]{1,100}", str(name)) and isinstance(template, str):
            (folder / template_file(name)).write_bytes(template.encode())
        else:
            warnings.warn(f"the chat template {name!r:.60} cannot be saved as a file, and is left out", stacklevel=2)
    if templates and "default" not in templates:
        warnings.warn("none of the chat templates is named default, so the bundle cannot chat", stacklevel=2)


def generation(checkpoint: Checkpoint, config: Any, tokenizer: Any, context: int) -> Generation:
    # Older checkpoints keep these settings in config.json.
    stated = checkpoint.read_json("generation_config.json") or checkpoint.read_json("config.json")
    defaults: dict[str, Any] = {name: stated.get(TRANSFORMERS_NAMES.get(name, name)) for name in DEFAULT_NAMES}
    defaults = {name: value for name, value in defaults.items() if value is not None}
    if stated.get("do_sample") is False:
        defaults["temperature"] = 0.0
    defaults |= checkpoint.recipe.defaults
    try:
        SamplingParams(**defaults)
    except ParameterError as error:
        raise QsampleError(f"{checkpoint.folder / 'generation_config.json'}: {error}") from error
    dropped = [name for name, neutral in _UNSUPPORTED.items() if stated.get(name) not in (None, neutral, [], {})]
    if isinstance(stated.get("max_length"), int) and stated["max_length"] < context and "max_tokens" not in defaults:
        dropped.append("max_length")
    if checkpoint.is_speech:  # the graph's rules apply these
        dropped = [name for name in dropped if not name.endswith("suppress_tokens")]
    if dropped:
        warnings.warn(
            f"the checkpoint sets {', '.join(dropped)}, which the bundle does not apply by default", stacklevel=2
        )

    def ids(name: str) -> list[int]:
        given = [stated.get(name), getattr(config, name, None), getattr(tokenizer, name, None)]
        flat = [i for each in given for i in (each if isinstance(each, list | tuple) else [each])]
        return list(dict.fromkeys(i for i in flat if isinstance(i, int) and 0 <= i < config.vocab_size))

    special = {} if tokenizer is None else tokenizer.special_tokens_map
    return Generation(
        defaults,
        tuple(sorted(ids("eos_token_id"))),
        next(iter(ids("bos_token_id")), None),
        {name: token for name, token in special.items() if isinstance(token, str)},
        checkpoint.recipe.tool_formats,
        checkpoint.recipe.reasoning_formats,
    )


def write_license(checkpoint: Checkpoint, folder: Path) -> Source:
    """Copy the licence files, and the model card, which is where most checkpoints state their terms."""
    for pattern in LICENSES:
        for path in checkpoint.folder.glob(pattern):
            if path.is_file():
                shutil.copyfile(path, folder / path.name)
    if len(checkpoint.folders) > 1:
        terms = [path for pattern in (*LICENSES, "README.md") for path in checkpoint.folders[0].glob(pattern)]
        for path in filter(Path.is_file, terms):
            shutil.copyfile(path, folder / f"LICENSE_OF_ADAPTER.{path.name}")
    stated = None
    if (card := checkpoint.folder / "README.md").is_file():
        shutil.copyfile(card, folder / "SOURCE_MODEL_CARD.md")
        stated = re.search(r"^license: *[\"']?([\w.+-]+)", card.read_text("utf-8", "replace"), re.MULTILINE)
    return Source(checkpoint.name, checkpoint.revision, checkpoint.model_type, stated[1] if stated else None)
