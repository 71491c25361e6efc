"""Continuous batching over a back end. Nothing here imports torch."""
