"""GGUF files: which one a name means, and what its header says. Nothing here needs torch or the gguf package."""
