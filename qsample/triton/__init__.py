"""A model repository for Triton Inference Server's Python back end (see docs/guide/triton.md)."""
