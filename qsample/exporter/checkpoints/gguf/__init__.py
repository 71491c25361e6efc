"""A GGUF file as a transformers model: its config, its tensors and its tokenizer."""
