"""A multimodal model's vision tower and projector as one graph: a tile's pixels in, its tokens' embeddings out."""

from collections.abc import Mapping, Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from qsample.nn.attention import attending_to_all
from qsample.signature import IMAGE_EMBEDDINGS, PIXELS

WITH_TILES = ("idefics3", "smolvlm")  # SmolVLM's two names


class Patches(nn.Module):
    """A convolution whose patches do not overlap, as the matrix product that it is, which the native kernels have."""

    def __init__(self, convolution: nn.Conv2d) -> None:
        super().__init__()
        self.edge = convolution.kernel_size[0]
        self.weight, self.bias = nn.Parameter(convolution.weight.flatten(1), False), convolution.bias

    def forward(self, pixels: Tensor) -> Tensor:
        across, edge = pixels.shape[-1] // self.edge, self.edge
        whole = pixels[..., : across * edge, : across * edge].reshape(1, 3, across, edge, across, edge)
        patches = whole.permute(0, 2, 4, 1, 3, 5).reshape(1, across * across, 3 * edge * edge)
        return nn.functional.linear(patches, self.weight, self.bias).transpose(1, 2).unflatten(2, (across, across))


class Tower(nn.Module):
    """It computes in float32 whatever the decoder's type, since it always runs on a CPU."""

    def __init__(self, whole: Any, edge: int, scale: Sequence[float], shift: Sequence[float]) -> None:
        """Each channel of a pixel, from 0 to 255, is multiplied by its `scale`, and then has its `shift` added."""
        super().__init__()
        self.model, self.edge = whole.base_model, edge
        self.scale, self.shift = (nn.Buffer(torch.tensor(each, dtype=torch.float32)) for each in (scale, shift))
        self.parts = [part for part in self.model.children() if part is not whole.get_decoder()]
        for part in self.parts:
            part.float()
        self._embeddings = next(module for module in self.model.modules() if hasattr(module, "patch_embedding"))
        self.patches = Patches(self._embeddings.patch_embedding)
        self.positions = nn.Buffer(self._positions()) if self.model.config.model_type in WITH_TILES else None

    def forward(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        pixels = (inputs[PIXELS].float() * self.scale + self.shift).permute(0, 3, 1, 2)
        tower = self.model.vision_tower if self.positions is None else self.model.vision_model
        tower.set_attn_implementation(attending_to_all())
        with patch.object(self._embeddings.patch_embedding, "forward", self.patches.forward):
            if self.positions is None:
                return {IMAGE_EMBEDDINGS: self.model.get_image_features(pixels).pooler_output[0][None]}
            # SmolVLM's own code drops padding by its values, which cannot be traced. A tile has none.
            hidden = tower.encoder(inputs_embeds=self.patches(pixels).flatten(2).transpose(1, 2) + self.positions)[0]
            return {IMAGE_EMBEDDINGS: self.model.connector(tower.post_layernorm(hidden))}

    @torch.no_grad()
    def _positions(self) -> Tensor:
        """The position embeddings [1, patches, width] that SmolVLM adds to a whole tile."""
        found, across = [], self.edge // self.patches.edge
        with self._embeddings.position_embedding.register_forward_hook(lambda _, __, result: found.append(result)):
            self._embeddings(torch.zeros(1, 3, self.edge, self.edge), torch.ones(1, across, across, dtype=torch.bool))
        return found[0]
