"""Text to token ids and back: tokenizers, chat templates, grammars, stop strings and prompt files."""
