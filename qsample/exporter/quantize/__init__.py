"""Weight-only quantization and pruning of a torch model, before it is traced."""
