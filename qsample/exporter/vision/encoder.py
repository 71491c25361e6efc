"""Quantize and trace a vision tower, and have transformers say what it and the decoder should give for an image."""

from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor, nn

from qsample.errors import QsampleError, first_line
from qsample.exporter import graphs, trace
from qsample.exporter.quantize.model import BLOCKS, Origin, Table
from qsample.exporter.quantize.rounding import to_nearest
from qsample.exporter.reference import IMAGE_SPAN, ExpectedImage
from qsample.exporter.vision.planning import Plan
from qsample.nn.vision import Tower
from qsample.options import Options
from qsample.signature import vision_signature

(BLOCK,) = BLOCKS["int8"]


@torch.no_grad()
def convert_tower(whole: Any, plan: Plan, options: Options) -> tuple[ir.Model, ExpectedImage]:
    """The encoder's graph, ready for a target's passes, and what it should compute."""
    tower = Tower(whole, plan.vision.tile_edge, plan.scale, plan.shift)
    quantized = _quantize(tower) if options.quantize else {}
    expected = _expectation(whole, tower, plan)
    signature = vision_signature(tower.edge, *expected.embeddings.shape)
    try:
        model = trace.with_origins(
            trace.trace(tower, tower.forward, signature.inputs, signature.outputs, options.opset)
        )
    except torch.onnx.OnnxExporterError as error:
        reason = first_line(error.__cause__ or error)
        raise QsampleError(f"torch cannot trace the vision tower: {reason}. --text-only leaves it out.") from error
    return graphs.prepare_encoder(model, quantized), expected


def forward_with_image(whole: Any, image: ExpectedImage, input_ids: Tensor, **rest: Any) -> Any:
    """Run the whole transformers model, with the first embeddings of `image` at `IMAGE_SPAN` of the first row."""
    embedded, kinds = whole.get_input_embeddings()(input_ids), torch.zeros_like(input_ids)
    embedded[0, IMAGE_SPAN], kinds[0, IMAGE_SPAN] = torch.from_numpy(image.in_span), 1
    rest |= {"token_type_ids": kinds} if whole.config.model_type == "gemma3" else {}
    return whole(inputs_embeds=embedded, **rest)


def _quantize(tower: Tower) -> Table:
    """A tower gets 8 bits in every mode: it is small beside its decoder, and its cost is arithmetic and not memory."""
    table, own = {}, {module for part in tower.parts for module in part.modules()}
    for name, module in tower.model.named_modules():
        if module in own and isinstance(module, nn.Linear) and module.in_features % BLOCK == 0:
            table[Origin(f"{name}.weight")] = rounded = to_nearest(module.weight, 8, BLOCK)
            rounded.write_to(module.weight)
    return table


def _expectation(whole: Any, tower: Tower, plan: Plan) -> ExpectedImage:
    """The tile is smooth, like a photograph. On noise, rounding the activations would cost far more."""
    ramp = np.linspace(0, 1, tower.edge)
    waves = [np.outer(np.sin(ramp * (3 + 4 * channel)), np.cos(ramp * (9 - 3 * channel))) for channel in range(3)]
    tile = (127 + 127 * np.stack(waves, -1)).astype(np.uint8)
    pixels = (torch.from_numpy(tile) * tower.scale + tower.shift).permute(2, 0, 1)[None]
    embeddings = whole.get_image_features(pixels if tower.positions is None else pixels[None]).pooler_output[0]
    if len(embeddings) != plan.vision.tile_tokens:
        counts = f"{len(embeddings)} tokens for an image, and its config.json implies {plan.vision.tile_tokens}"
        raise QsampleError(f"the vision tower gives {counts}. --text-only leaves it out.")
    return ExpectedImage(tile, embeddings.float().numpy())
