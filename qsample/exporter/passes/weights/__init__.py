"""Passes over projections and their weights, quantized or not."""
