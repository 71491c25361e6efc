"""Passes that work around an operator which a runtime lacks or gets wrong."""
