"""Everything in a bundle but the graphs: tokenizer, chat template, generation defaults and licence."""

import re
import shutil
import warnings
from pathlib import Path
from typing import Any

from qsample.bundle import TOKENIZER, Generation, Source
from qsample.bundle.folder import template_file
from qsample.errors import ParameterError, QsampleError
from qsample.exporter.defaults import checkpoint_defaults
from qsample.store.checkpoint import LICENSES, Checkpoint
from qsample.store.hub.contents import short_name
from qsample.store.sources import source_of

# Where PEFT and transformers' Trainer write the path of a base model that was a folder.
_BASE_PATH = re.compile(r"(?:base_model:(?: +|adapter:)[\"']?|huggingface\.co/)((?:/|[A-Z]:\\)[^\n\"')]+)")


def write_tokenizer(tokenizer: Any, folder: Path) -> None:
    # Save the tokenizer as transformers set it up: the checkpoint's own file may differ in BOS and prefix spaces.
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


def generation(checkpoint: Checkpoint, config: Any, tokenizer: Any) -> Generation:
    # Older checkpoints keep these settings in config.json.
    file = "generation_config.json" if checkpoint.read_json("generation_config.json") else "config.json"
    stated = checkpoint.read_json(file)
    try:
        defaults = checkpoint_defaults(stated, checkpoint, config.vocab_size, tokenizer)
    except ParameterError as error:
        raise QsampleError(f"{checkpoint.folder / file}: {error}") from error

    def ids(name: str) -> list[int]:
        given = [stated.get(name), getattr(config, name, None), getattr(tokenizer, name, None)]
        flat = [i for each in given for i in (each if isinstance(each, list | tuple) else [each])]
        return list(dict.fromkeys(i for i in flat if isinstance(i, int) and 0 <= i < config.vocab_size))

    # llama.cpp and a multimodal model's processor add BOS to a chat, so their templates may leave it out.
    adds_bos = tokenizer is not None and (checkpoint.gguf or checkpoint.read_json("config.json").get("vision_config"))
    chat_bos = tokenizer.bos_token_id if adds_bos and tokenizer.encode("")[:1] == [tokenizer.bos_token_id] else None
    special = {} if tokenizer is None else tokenizer.special_tokens_map
    return Generation(
        defaults,
        tuple(sorted(ids("eos_token_id"))),
        next(iter(ids("bos_token_id")), None),
        {name: token for name, token in special.items() if isinstance(token, str)},
        checkpoint.recipe.tool_formats,
        checkpoint.recipe.reasoning_formats,
        has_only_own_formats=True,
        do_sample=None if checkpoint.recipe.defaults else stated.get("do_sample") is True,
        chat_bos=chat_bos,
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
            (folder / f"LICENSE_OF_ADAPTER.{path.name}").write_bytes(_without_paths(path, checkpoint))
    stated = None
    if (card := checkpoint.folder / "README.md").is_file():
        (folder / "SOURCE_MODEL_CARD.md").write_bytes(_without_paths(card, checkpoint))
        stated = re.search(r"^license: *[\"']?([\w.+-]+)", card.read_text("utf-8", "replace"), re.MULTILINE)
    if stated is None and checkpoint.gguf is not None:
        stated = re.fullmatch(r"([\w.+-]+)", str(checkpoint.gguf.metadata.get("general.license", "")))
    return source_of(checkpoint, stated[1] if stated else None)


def _without_paths(card: Path, checkpoint: Checkpoint) -> bytes:
    """A model card's bytes, with the paths of the checkpoint's folders and of its base cut to their last names."""
    text = card.read_bytes().decode("utf-8", "surrogateescape")
    paths = {*map(str, checkpoint.folders), *(path.strip() for path in _BASE_PATH.findall(text))}
    either = "|".join(map(re.escape, sorted(paths, key=len, reverse=True)))
    whole_path = rf"(?<![\w.])(?:{either})(?![\w-])"  # not a part of a name or an address
    return re.sub(whole_path, lambda found: short_name(found[0]), text).encode("utf-8", "surrogateescape")
