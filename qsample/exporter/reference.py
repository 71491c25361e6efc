"""What a graph is compared with: the source model, and the sampler module, both run eagerly."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from qsample.audio.spectrogram import probe_features
from qsample.backends import Setup
from qsample.bundle import Bundle, Manifest
from qsample.errors import QsampleError
from qsample.exporter.modules import remake_sampler, sampler_manifest
from qsample.runtime.batch import Batch

ROWS, TOKENS, DECODED = 2, 20, 2


IMAGE_SPAN = slice(3, 11)  # where the first row has the first tokens of a tile, if the model takes images


class ExpectedImage(NamedTuple):
    tile: np.ndarray  # [edge, edge, 3]
    embeddings: np.ndarray  # [tokens, H]

    @property
    def in_span(self) -> np.ndarray:
        return np.resize(self.embeddings, (IMAGE_SPAN.stop - IMAGE_SPAN.start, self.embeddings.shape[1]))


class Expected(NamedTuple):
    ids: np.ndarray  # [ROWS, length]
    logprobs: np.ndarray  # [ROWS, DECODED + 1, V], at the last positions
    image: ExpectedImage | None = None


class InFloat32(TorchFunctionMode):
    """Runs a model in float32 by widening each weight as it is used, so that no second model is held."""

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.__getitem__ and isinstance(args[0], torch.nn.Parameter):
            return function(*args).float()  # one expert, and not its whole stack
        args, kwargs = tree_map_only(torch.nn.Parameter, torch.Tensor.float, (args, kwargs or {}))
        return function(*args, **kwargs)


@torch.no_grad()
def expectation(
    model: Any,
    num_valid: int,
    context: int,
    past_window: bool,
    decoded: int = DECODED,
    text: Sequence[int] = (),
    forward: Callable[..., Any] | None = None,
) -> Expected:
    """Run the source model. With `past_window` the text is longer than its window, to show one that was missed.

    The ids are random, unless there is a `text`. A quantized model needs one: on random ids, rounding the activations
    moves a trained model's logits several times as far as on anything that it would really be given.
    `forward` is called in place of the model, if it is given.
    """
    window = getattr(model.config.get_text_config(), "sliding_window", None) or 0
    length = min(context, TOKENS + (window if past_window and window < context else 0))
    ids = torch.randint(num_valid // 2, (ROWS, length), generator=torch.Generator().manual_seed(0))
    if text:
        ids = torch.from_numpy(np.resize(text, (ROWS, length)))
    if isinstance(bos := getattr(model.config.get_text_config(), "bos_token_id", None), int) and 0 <= bos < num_valid:
        ids[:, 0] = bos
    model.set_experts_implementation("eager")
    last, forward = min(decoded + 1, length), forward or model
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, args: args[0][:, -last:]):
        logits = forward(input_ids=ids, use_cache=False).logits.float()
        if not logits.isfinite().all():
            overflow = "it overflows in float16: use --dtype bfloat16 or float32"
            cause = overflow if model.dtype == torch.float16 else "its weights may be damaged"
            raise QsampleError(f"the model's logits are not finite; {cause}")
        # torch's half-precision sums differ from one CPU to the next, enough to send a token to another expert.
        if model.dtype != torch.float32 and any(".experts." in name for name, _ in model.named_parameters()):
            with InFloat32():
                logits = forward(input_ids=ids, use_cache=False).logits
    return Expected(ids.numpy(), logits.log_softmax(-1).numpy())


def sampler_expectation(vocab_size: int) -> Expected:
    """Make up log-probabilities for the sampler alone, which is given them as its logits."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(vocab_size, (ROWS, DECODED + 2), generator=generator)
    logits = 3 * torch.randn(ROWS, DECODED + 1, vocab_size, generator=generator)
    return Expected(ids.numpy(), logits.log_softmax(-1).numpy())


def eager_sampler(bundle: Bundle, slots: int) -> Batch:
    """The torch module of this bundle's sampler, which takes `logits`."""
    manifest, alone = bundle.ranks[-1].manifest, copy(bundle.ranks[-1])
    options = replace(manifest.options, batch_size=None, prefill_length=None, return_probs=False)
    alone.manifest = replace(manifest, options=options)
    of_sampler = sampler_manifest(remake_sampler(alone), options)
    alone.manifest = replace(of_sampler, files=manifest.files, graphs=manifest.graphs)
    return Batch("torch", alone, Setup(slots))


def play_probe(batch: Batch, manifest: Manifest) -> None:
    """Give every slot of a speech model the audio that its source model was run on."""
    if manifest.speech is not None:
        batch.backend.encode(0, probe_features(manifest.speech.mel_bins))
        for slot in range(1, batch.slots):
            batch.backend.copy(0, slot, 0)
