"""Hosts that need no Python: the sources of a C library and of a JavaScript package, and what writes them out."""
