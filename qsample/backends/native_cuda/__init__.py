"""qsample's own kernels on an NVIDIA GPU. docs/internals/cuda-kernels.md describes how the parts fit."""
