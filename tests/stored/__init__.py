"""One small bundle of each released format, as it was written, with what it generated then. Never regenerate them."""
