"""Load a checkpoint with transformers: safetensors only, and no code of the checkpoint's own."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from qsample.bundle import MTP, Manifest
from qsample.errors import ParameterError, QsampleError, first_line
from qsample.exporter.architecture import check_architecture
from qsample.exporter.checkpoints.adapter import adapt_config, check_adapter, merged, without_adapter
from qsample.exporter.checkpoints.gguf.config import read_config
from qsample.exporter.checkpoints.gguf.tokenizer import read_tokenizer
from qsample.exporter.checkpoints.schemes import open_weights
from qsample.exporter.checkpoints.stored import StoredWeights
from qsample.exporter.leftovers import check_leftovers
from qsample.exporter.speech import listener
from qsample.nn import Sampler, SamplingLM
from qsample.nn.mtp import MtpHead
from qsample.nn.speech import decoder_config
from qsample.store.checkpoint import MXFP4, Checkpoint
from qsample.store.sources import find_source


@contextmanager
def quiet() -> Iterator[None]:
    """Silence transformers' warnings and progress bars, which are meant for people who call it themselves."""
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
    check_adapter(checkpoint)
    with loading(f"the config of {checkpoint.name}"):
        whole = _whole_config(checkpoint)
    config = decoder_config(whole) if checkpoint.is_speech else whole.get_text_config()
    if not checkpoint.is_speech:
        check_architecture(whole, kind)
    if checkpoint.adapter is not None:
        with loading(f"the adapter of {checkpoint.name}"):
            adapt_config(config, checkpoint.adapter)
    return config


def _whole_config(checkpoint: Checkpoint) -> Any:
    if checkpoint.gguf is not None:
        return read_config(checkpoint.gguf)
    with without_adapter(checkpoint) as folder:
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _quantization(config: Any) -> str | None:
    settings = getattr(config, "quantization_config", None)
    return str(settings.get("quant_method")) if settings else None


def load_model(checkpoint: Checkpoint, dtype: str, stored: StoredWeights | None = None) -> Any:
    """`stored` are a quantized checkpoint's weights, if the caller has opened them."""
    return decoder_of(load_whole(checkpoint, dtype, stored), checkpoint)


def decoder_of(whole: Any, checkpoint: Checkpoint) -> Any:
    """What a step's graph is traced from. It shares its weights with `whole`."""
    model = listener(whole, checkpoint, load_tokenizer(checkpoint)) if checkpoint.is_speech else _text_model(whole)
    return model.eval().requires_grad_(False)


def load_whole(checkpoint: Checkpoint, dtype: str, stored: StoredWeights | None = None) -> Any:
    """The transformers model with all its towers, and with any adapter merged."""
    check_adapter(checkpoint)
    stored = stored or open_weights(checkpoint)
    with loading(checkpoint.name), without_adapter(checkpoint) as folder:
        whole = _whole_config(checkpoint)
        is_causal = type(whole) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        loader = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForImageTextToText
        loader = transformers.AutoModelForSpeechSeq2Seq if checkpoint.is_speech else loader
        widened = (
            {"quantization_config": transformers.Mxfp4Config(dequantize=True)} if _quantization(whole) == MXFP4 else {}
        )
        if stored is not None:
            model, report = stored.load(loader, whole, getattr(torch, dtype))
        else:
            model, report = loader.from_pretrained(
                folder,
                dtype=getattr(torch, dtype),
                attn_implementation="eager",
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
                **widened,
            )
    if missing := sorted(report["missing_keys"]):  # transformers would fill them with random numbers
        raise QsampleError(f"{checkpoint.name} lacks {len(missing)} of its weights, such as {missing[0]}")
    check_leftovers(checkpoint, report["unexpected_keys"], model, model if checkpoint.is_speech else _text_model(model))
    if checkpoint.adapter is not None:
        with loading(checkpoint.name):
            model = merged(model, checkpoint.adapter)
    return model


def own_tokenizer(tokenizer: Any) -> Any:
    """A copy of the tokenizer that a caller gave, if any, since writing one changes its padding and truncation."""
    if tokenizer is not None and not isinstance(tokenizer, transformers.PreTrainedTokenizerFast):
        raise ParameterError(
            "tokenizer must be a transformers tokenizer that has a tokenizer.json, as AutoTokenizer gives or "
            f"PreTrainedTokenizerFast(tokenizer_object=...) makes, got {type(tokenizer).__name__}",
            field="tokenizer",
        )
    return copy.deepcopy(tokenizer)


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    """The checkpoint's tokenizer, or None if it has none. Its bundle then takes token ids only."""
    tokenizer = _read_tokenizer(checkpoint) if checkpoint.tokenizer is None else checkpoint.tokenizer
    for name in ("clean_up_tokenization_spaces", "response_template"):  # neither changes a token
        if getattr(tokenizer, name, None) and not checkpoint.is_speech:
            warnings.warn(f"the tokenizer sets {name}, which the bundle does not apply", stacklevel=2)
    return tokenizer


def _read_tokenizer(checkpoint: Checkpoint) -> Any:
    if checkpoint.tokenizer_folder is None:
        with loading(f"the tokenizer of {checkpoint.name}"):
            return checkpoint.gguf and read_tokenizer(checkpoint.gguf)
    with loading(f"the tokenizer of {checkpoint.name}"), without_adapter(checkpoint) as base:
        folder = base if checkpoint.tokenizer_folder == checkpoint.folder else checkpoint.tokenizer_folder
        is_known = checkpoint.read_json("config.json").get("model_type") in transformers.CONFIG_MAPPING
        config = _whole_config(checkpoint) if is_known or checkpoint.gguf else None
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise QsampleError(f"the tokenizer of {checkpoint.name} cannot be written as a tokenizer.json")
    # A multimodal checkpoint may give the template to its processor alone.
    tokenizer.chat_template = tokenizer.chat_template or checkpoint.read_json("chat_template.json").get("chat_template")
    return tokenizer


def _text_model(model: Any) -> Any:
    """A multimodal model's decoder and head as a plain causal LM, with no image handling left to trace."""
    config = model.config.get_text_config()
    if config is model.config or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return model
    with torch.device("meta"):
        text = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)](config)
    setattr(text, text.base_model_prefix, model.get_decoder())
    text.set_output_embeddings(model.get_output_embeddings())
    return text


def load_mtp(model: Any, is_quantized: bool = False) -> MtpHead | None:
    """The multi-token-prediction head of the checkpoint that `model` came from, if it has one."""
    if not getattr(model.config, "num_mtp_layers", None):
        return None
    if is_quantized:  # transformers would read its raw numbers from the files
        warnings.warn("the multi-token-prediction head of a quantized checkpoint is left out", stacklevel=2)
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
    """Load again the module that a bundle was exported from."""
    model = load_model(find_source(manifest.source), str(manifest.options.dtype))
    model = load_mtp(model) if manifest.kind == MTP else model
    has_hidden = manifest.signature.has_hidden_states
    return SamplingLM(
        model, sampler, max_context=manifest.max_context, hidden_states=has_hidden, vision=manifest.vision
    )
