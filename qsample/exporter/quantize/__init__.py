"""Weight-only quantization of a torch model, before it is traced."""
