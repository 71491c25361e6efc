"""The torch modules that are exported."""

from qsample.nn.lm import SamplingLM
from qsample.nn.sampler import Sampler

__all__ = ["Sampler", "SamplingLM"]
