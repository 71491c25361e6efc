"""Bundles on the Hugging Face Hub (see docs/hub.md)."""
