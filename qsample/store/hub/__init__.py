"""Every call to the Hugging Face Hub: checkpoints, bundles (see docs/hub.md) and datasets."""
