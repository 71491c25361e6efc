"""Every call to the Hugging Face Hub: checkpoints, bundles (see docs/guide/hub.md) and datasets."""
