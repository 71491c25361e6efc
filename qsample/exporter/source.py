"""Load a checkpoint with transformers: safetensors only, and no code of the checkpoint's own."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from qsample.bundle import MTP, Manifest
from qsample.errors import QsampleError, first_line
from qsample.exporter.checkpoint import Checkpoint, find
from qsample.nn import Sampler, SamplingLM
from qsample.nn.mtp import MtpHead

_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}


@contextmanager
def quiet() -> Iterator[None]:
    """transformers' advice is for people who call it themselves."""
    log = transformers.utils.logging
    verbosity, bars = log.get_verbosity(), log.is_progress_bar_enabled()
    log.set_verbosity_error()
    log.disable_progress_bar()
    try:
        yield
    finally:
        log.set_verbosity(verbosity)
        if bars:
            log.enable_progress_bar()


@contextmanager
def loading(what: str) -> Iterator[None]:
    """Turn whatever transformers raises into one line."""
    try:
        with quiet():
            yield
    except Exception as error:
        raise QsampleError(f"cannot load {what}: {first_line(error)}") from error


def load_config(checkpoint: Checkpoint) -> Any:
    """The text model's config, once it is clear that the architecture can work."""
    kind = checkpoint.model_type
    if kind not in transformers.CONFIG_MAPPING:
        raise QsampleError(f"transformers has no architecture {kind!r}, and qsample runs no code from a checkpoint")
    with loading(f"the config of {checkpoint.name}"):
        whole = transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
    if whole.is_encoder_decoder or type(whole) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise QsampleError(f"{kind} is not a decoder-only language model")
    if getattr(whole, "quantization_config", None):
        raise QsampleError(f"{checkpoint.name} is already quantized. Export the original checkpoint instead.")
    config = whole.get_text_config()
    others = sorted(set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYERS)
    if others or getattr(transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(whole)], "_is_stateful", False):
        reason = f"{', '.join(others)} layers" if others else "recurrent state"
        raise QsampleError(f"{kind} cannot be exported: it has {reason}, and the graph keeps only a key-value cache")
    return config


def load_model(checkpoint: Checkpoint, dtype: str) -> Any:
    with loading(checkpoint.name):
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            checkpoint.folder,
            dtype=getattr(torch, dtype),
            attn_implementation="eager",
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    if missing := sorted(report["missing_keys"]):  # transformers would fill them with random numbers
        raise QsampleError(f"{checkpoint.name} lacks {len(missing)} of its weights, such as {missing[0]}")
    return _text_model(model).eval().requires_grad_(False)


def _text_model(model: Any) -> Any:
    """Of a multimodal model, the decoder and head as a plain causal LM, with no image handling left to trace."""
    config = model.config.get_text_config()
    if config is model.config or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return model
    with torch.device("meta"):
        text = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)](config)
    setattr(text, text.base_model_prefix, model.get_decoder())
    text.set_output_embeddings(model.get_output_embeddings())
    return text


def load_mtp(model: Any) -> MtpHead | None:
    """The multi-token-prediction head of the checkpoint that `model` came from, if it has one."""
    if not getattr(model.config, "num_mtp_layers", None):
        return None
    from transformers.modeling_layers import MtpLayer, MtpModel

    # transformers looks for it only after as many layers as the family's own releases have.
    following = rf"model\.layers\.{model.config.num_hidden_layers}\..*"
    model._keys_to_ignore_on_load_unexpected = [*(model._keys_to_ignore_on_load_unexpected or ()), following]
    try:
        with quiet():
            mtp = MtpModel.from_pretrained(model)
        if not isinstance(mtp.layers[0], MtpLayer):
            raise ValueError(f"its layers are {type(mtp.layers[0]).__name__}")
    except (RuntimeError, ValueError) as error:
        warnings.warn(f"the multi-token-prediction head is left out: {first_line(error):.200}", stacklevel=2)
        return None
    head = MtpHead(mtp).eval().requires_grad_(False)
    head.set_attn_implementation("eager")
    return head


def reload_lm(manifest: Manifest, sampler: Sampler) -> SamplingLM:
    """The module that a bundle was exported from."""
    model = load_model(find_source(manifest), manifest.options.dtype)
    model = load_mtp(model) if manifest.kind == MTP else model
    return SamplingLM(
        model, sampler, max_context=manifest.max_context, hidden_states=manifest.signature.has_hidden_states
    )


def find_source(manifest: Manifest) -> Checkpoint:
    assert manifest.source is not None
    try:
        return find(manifest.source.model, revision=manifest.source.revision)
    except QsampleError as error:
        raise QsampleError(f"this needs the checkpoint that the bundle was exported from: {error}") from error
