"""The torch modules that are exported."""

from qsample.nn.lm import SamplingLM
from qsample.nn.processor import LogitsProcessor
from qsample.nn.sampler import Sampler

__all__ = ["LogitsProcessor", "Sampler", "SamplingLM"]
