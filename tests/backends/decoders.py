"""Each family's decoder, lowered for the two NVIDIA targets. That takes a fraction of the time of a whole export."""

import onnx_ir as ir
import pytest

from qsample.bundle import Bundle
from qsample.exporter import graphs, source
from qsample.exporter.modules import make_sampler
from qsample.exporter.targets import cuda, tensorrt
from qsample.exporter.trace import trace_decoder
from qsample.nn import SamplingLM
from qsample.store.checkpoint import find
from tests.conftest import once_a_run


@pytest.fixture(scope="session")
def decoders(shared, checkpoint, bundle):
    """Gives a family's folder of `tensorrt.onnx` and `cuda.onnx`, made from the float32 trace of its default bundle."""

    def lower(family, folder):
        manifest = Bundle(bundle(family)).manifest
        sampler = make_sampler(manifest.vocab_size, manifest.num_valid, manifest.options)
        with source.quiet():
            model = source.load_model(find(checkpoint(family)), "float32")
            lm = SamplingLM(model, sampler, max_context=manifest.max_context)
            traced = graphs.prepare(trace_decoder(lm, manifest.options.opset), {})
        lowered = {}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(tensorrt.attention, "TYPES", [ir.DataType.FLOAT])  # fuse attention as in half precision
            for name, target in (("tensorrt", tensorrt.TARGET), ("cuda", cuda.TARGET)):
                lowered[name] = graphs._lower(traced, target, target.model_passes(manifest.options))
        folder.mkdir()
        for name, decoder in lowered.items():
            ir.save(decoder, folder / f"{name}.onnx")

    return once_a_run(shared, "decoders", lower)
