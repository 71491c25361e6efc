"""The native scorer's graph, and inputs for it."""

import numpy as np
import onnx_ir as ir

from qsample.exporter.passes import apply
from qsample.exporter.recorder import record
from qsample.exporter.targets.native.sampler import score_natively
from qsample.nn.scorer import Scorer


def model(vocab, num_valid):
    built = record(Scorer(vocab, num_valid), {}, opset=24, lanes=1)
    apply([score_natively], built)
    return ir.to_proto(built).SerializeToString()


def feeds(vocab):
    rng = np.random.default_rng(0)
    logits = rng.standard_normal((2, 3, vocab), np.float32) * 3
    return {"logits": logits, "target_ids": rng.integers(0, vocab, (2, 3), np.int32)}
