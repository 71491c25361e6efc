"""Images for a model with a vision tower: decoding them, and cutting them into tiles. Nothing here imports torch."""
