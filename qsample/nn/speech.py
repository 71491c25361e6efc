"""An unmodified Whisper as two graphs: an encoder that fills a slot's fixed state, and a decoder that reads it."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from qsample.bundle.speech import Speech
from qsample.nn.attention import attending_to_all
from qsample.nn.lm import SamplingLM
from qsample.nn.sampler import Sampler
from qsample.nn.speech_rules import Bans, SpeechRules
from qsample.nn.step import current_step
from qsample.signature import FEATURES, CrossAttentionCache, with_speech_rules


def decoder_config(whisper: Any) -> SimpleNamespace:
    """The config of Whisper's decoder, under the names that a language model's config has."""
    config = SimpleNamespace(vocab_size=whisper.vocab_size, eos_token_id=whisper.eos_token_id)
    config.num_hidden_layers, config.max_position_embeddings = whisper.decoder_layers, whisper.max_target_positions
    config.bos_token_id, config.get_text_config = whisper.decoder_start_token_id, lambda: config
    return config


class Listener(nn.Module):
    """Whisper with the interface of a causal LM. Outside a step it is the source model, decoding `features`."""

    def __init__(self, whisper: Any, speech: Speech, bans: Bans, features: Tensor) -> None:
        super().__init__()
        self.whisper, self.speech, self.bans, self.features = whisper, speech, bans, features.to(whisper.dtype)
        self.config, self.dtype, self.device = decoder_config(whisper.config), whisper.dtype, whisper.device
        self.set_attn_implementation = whisper.set_attn_implementation
        self.set_experts_implementation = whisper.set_experts_implementation
        self.get_input_embeddings = whisper.get_input_embeddings
        self.get_output_embeddings = whisper.get_output_embeddings
        self._encoded: Tensor | None = None

    def get_decoder(self) -> Any:
        return self.whisper.model.decoder

    @property
    def cross_attentions(self) -> list[Any]:
        return [layer.encoder_attn for layer in self.get_decoder().layers]

    @staticmethod
    def is_encoders(parameter: str) -> bool:
        """Whether `parameter` belongs to the encoder graph rather than the decoder's."""
        return any(part in parameter for part in (".encoder.", ".encoder_attn.k_proj.", ".encoder_attn.v_proj."))

    def forward(self, input_ids: Tensor, **rest: Any) -> SimpleNamespace:
        if step := current_step():
            length = self.whisper.config.max_source_positions
            step.cross_attention = {
                each: CrossAttentionCache(each.num_heads, length, each.head_dim) for each in self.cross_attentions
            }
            encoded = torch.zeros(1, 1, self.whisper.config.d_model, dtype=self.dtype)  # nothing reads its keys
        else:
            encoded = self._encoded = (
                self.whisper.model.encoder(self.features)[0] if self._encoded is None else self._encoded
            )
        output = self.get_decoder()(input_ids, encoder_hidden_states=encoded.expand(input_ids.shape[0], -1, -1), **rest)
        return SimpleNamespace(logits=self.whisper.proj_out(output[0]), cache=output.cache)

    @contextmanager
    def hearing_nothing(self) -> Iterator[None]:
        """Make cross-attention give zeros, as it does in a slot that has had no audio yet."""
        with ExitStack() as stack:
            for attention in self.cross_attentions:
                stack.enter_context(attention.v_proj.register_forward_hook(lambda _, __, values: values * 0))
            yield

    def encode(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The encoder graph: audio features in, each layer's cross-attention keys and values out."""
        self.set_attn_implementation(attending_to_all())
        encoded, outputs = self.whisper.model.encoder(inputs[FEATURES].to(self.dtype))[0], {}
        for layer, attention in enumerate(self.cross_attentions):
            for kind, projection in (("key", attention.k_proj), ("value", attention.v_proj)):
                by_head = projection(encoded).unflatten(2, (attention.num_heads, -1))
                outputs[f"encoder_{kind}_{layer}"] = by_head.transpose(1, 2)
        return outputs


class SpeechLM(SamplingLM):
    def __init__(self, model: Listener, sampler: Sampler, *, max_context: int) -> None:
        super().__init__(model, sampler, max_context=max_context)
        # Traced with the decoder.
        self.decoder.rules = self._rules = SpeechRules(model.speech, model.bans, sampler.vocab_size)
        self.signature = with_speech_rules(self.signature)

    def logits(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        outputs = super().logits(inputs)
        return outputs | self._rules(outputs["logits"][:, 0], inputs)
