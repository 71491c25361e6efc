"""Have TensorRT-RTX's attention kernels stop at each row's live length, where a mask makes them read a whole cache.

The graph itself has only masks, since lengths are not safe everywhere:

- TensorRT's parser drops the standard operator's `nonpad_kv_seqlen`, and RTX 1.7 drops lengths that come with a mask.
- TensorRT 11.1 and 11.2 can attend past the lengths, with no error (NVIDIA/TensorRT-Model-Connect, pull request 1035).
"""

from typing import Any

# The names of two values in the tensorrt target's graph.
CAUSAL_MASK = "causal_mask"  # query i of S sees key j if j <= i + length - S
LIVE_LENGTHS = "live_lengths"  # [B] int32: each row's length, with its new tokens


def attend_by_lengths(trt: Any, network: Any) -> None:
    """Replace each attention that has the causal mask by one that is given the lengths."""
    layers = list(network)
    makers = {layer.get_output(0).name: layer for layer in layers if layer.num_outputs}
    results = {}
    for layer in layers:
        if layer.type != trt.LayerType.ATTENTION_OUTPUT:
            continue
        layer.__class__ = trt.IAttentionOutputLayer  # how TensorRT's bindings cast
        parsed = layer.attention
        query, scaled_keys, values = map(parsed.get_input, range(3))
        # The parser multiplies the keys by the scale, which is 1. For that, RTX 1.7 copies the cache at every step.
        keys = makers[scaled_keys.name].get_input(0)
        if parsed.mask is None or parsed.mask.name != CAUSAL_MASK:
            parsed.set_input(1, keys)
            continue
        softmax, causal = trt.AttentionNormalizationOp.SOFTMAX, trt.CausalMaskKind.LOWER_RIGHT
        attention = network.add_attention_v2(query, keys, values, softmax, causal)
        attention.key_value_lengths, attention.metadata = makers[LIVE_LENGTHS].get_output(0), parsed.metadata
        results[parsed.get_output(0).name] = attention.get_output(0)
    for layer in list(network):
        for index, tensor in enumerate(map(layer.get_input, range(layer.num_inputs))):
            if tensor is not None and tensor.name in results:
                layer.set_input(index, results[tensor.name])
