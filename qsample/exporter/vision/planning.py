"""Decide, before any weight is read, whether a checkpoint's vision tower is exported, and how it takes an image."""

import warnings
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import transformers
from PIL import Image

from qsample.bundle import CHAT_TEMPLATE
from qsample.bundle.vision import MAX_EDGE, Vision
from qsample.errors import first_line
from qsample.exporter.reference import TOKENS
from qsample.exporter.source import quiet
from qsample.images.tiles import tiles_of
from qsample.nn.vision import WITH_TILES
from qsample.options import Options
from qsample.signature import MAX_CHUNK
from qsample.store.checkpoint import Checkpoint
from qsample.support import SUPPORT

_TOWERS = ("idefics3_vision", "smolvlm_vision", "siglip_vision_model", "clip_vision_model")
_PROBE_SIZES = ((150, 70), (45, 61))


class Plan(NamedTuple):
    vision: Vision
    scale: list[float]  # as `Tower` takes them
    shift: list[float]


class _Obstacle(Exception):
    """Why the tower is left out."""


def plan_vision(checkpoint: Checkpoint, options: Options, tokenizer: Any, context: int) -> Plan | None:
    """None if only the text model is exported. Unless that was asked for, a warning says what is left out."""
    stated = checkpoint.read_json("config.json")
    towers = [name for name in ("vision", "audio") if stated.get(f"{name}_config")]
    if options.text_only or not towers:
        return None
    try:
        _check_options(checkpoint.model_type, options, tokenizer)
        plan = _read(checkpoint, tokenizer)
        if context <= max(plan.vision.tile_tokens, TOKENS):
            raise _Obstacle(f"an image does not fit in a context of {context}")
    except _Obstacle as obstacle:
        left_out = f"its {' and '.join(towers)} tower is left out, since {obstacle}"
        warnings.warn(f"only the text model is exported: {left_out}", stacklevel=2)
        return None
    # In the older layout a tokenizer may have a template of its own, and it is the processor's that writes images.
    if checkpoint.tokenizer_folder and not (checkpoint.tokenizer_folder / CHAT_TEMPLATE).is_file():
        for name in ("processor_config.json", "chat_template.json"):
            tokenizer.chat_template = checkpoint.read_json(name).get("chat_template") or tokenizer.chat_template
    return plan


def _check_options(family: str, options: Options, tokenizer: Any) -> None:
    if family not in (*WITH_TILES, "gemma3", "llava"):
        raise _Obstacle("qsample takes images only for SmolVLM, Gemma 3 and LLaVA")
    for name in options.targets:
        if not SUPPORT[name].takes_images:
            raise _Obstacle(f"--target {name} takes no images")
    if options.ranks > 1 or options.batch_size or options.prefill_length:
        raise _Obstacle("a model that is split or has static shapes takes no images")
    if tokenizer is None:
        raise _Obstacle("the checkpoint has no tokenizer")


def _read(checkpoint: Checkpoint, tokenizer: Any) -> Plan:
    files = ("preprocessor_config.json", "processor_config.json")
    folder = next((each for each in checkpoint.folders if any((each / name).is_file() for name in files)), None)
    if folder is None:
        raise _Obstacle(f"the checkpoint has no {files[0]}")
    try:
        with quiet():
            config = transformers.AutoConfig.for_model(**checkpoint.read_json("config.json"))
            processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)
            plan = _plan(config, processor, tokenizer)
            _check_tiles(plan, processor)
    except _Obstacle:
        raise
    except Exception as error:
        raise _Obstacle(f"its image processor cannot be read: {first_line(error)}") from error
    return plan


def _plan(config: Any, processor: Any, tokenizer: Any) -> Plan:
    tower, kind = config.vision_config, type(config.vision_config).model_type
    if kind not in _TOWERS:
        raise _Obstacle(f"it is a {kind}, and qsample takes CLIP and SigLIP")
    token, patches = tokenizer.convert_ids_to_tokens(config.image_token_id), (tower.image_size // tower.patch_size) ** 2
    vision = Vision(token, token, config.image_token_id, patches, tower.image_size, int(processor.resample))
    if config.model_type == "gemma3":
        opening, closing = tokenizer.convert_ids_to_tokens([config.boi_token_index, config.eoi_token_index])
        vision = replace(vision, placeholder=opening, before=f"\n\n{opening}", after=f"{closing}\n\n")
        vision = replace(vision, tile_tokens=config.mm_tokens_per_image, sees_ahead=True)
    elif config.model_type == "llava":
        count = patches + (kind == "clip_vision_model") - (config.vision_feature_select_strategy != "full")
        background = tuple(int(each * 255) for each in processor.image_mean) if processor.do_pad else None
        vision = replace(vision, tile_tokens=count, shortest_edge=processor.size.get("shortest_edge"))
        vision = replace(vision, background=background)  # type: ignore[arg-type]
    else:
        around, longest = "<fake_token_around_image>", min(processor.size["longest_edge"], MAX_EDGE)
        vision = replace(vision, tile_tokens=patches // config.scale_factor**2, longest_edge=longest)
        before_part = around + "<row_${row}_col_${column}>" if processor.do_image_splitting else None
        vision = replace(vision, before_part=before_part, before=f"{around}<global-img>", after=around)

    added = {each.content for each in tokenizer.added_tokens_decoder.values()}
    if not ({vision.token, vision.placeholder} <= added and vision.token_id < config.get_text_config().vocab_size):
        raise _Obstacle("its image token is not one of the tokenizer's added tokens, or has no embedding")
    if vision.sees_ahead and vision.tile_tokens > MAX_CHUNK:
        raise _Obstacle(f"an image's {vision.tile_tokens} tokens must share a step, which takes {MAX_CHUNK}")
    mean, deviation = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    scale = np.full(3, processor.rescale_factor if processor.do_rescale else 1) / deviation
    return Plan(vision, scale.tolist(), (np.full(3, -1) * mean / deviation).tolist())


def _check_tiles(plan: Plan, processor: Any) -> None:
    """A processor has more settings than a plan does, so hold the plan to what the processor really gives."""
    for width, height in _PROBE_SIZES:
        image = Image.fromarray(np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8))
        found = (np.stack(tiles_of(plan.vision, image)) * plan.scale + plan.shift).transpose(0, 3, 1, 2)
        wanted = np.asarray(processor(images=[image])["pixel_values"])
        if found.size != wanted.size or not np.allclose(found, wanted.reshape(found.shape), atol=1e-4):
            raise _Obstacle("its image processor has a setting that qsample does not apply")
