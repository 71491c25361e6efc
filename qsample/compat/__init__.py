"""The interface of transformers and optimum-nvidia, over `LLM` (see docs/guide/transformers.md)."""
