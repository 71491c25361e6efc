"""Compile a bundle's tokenizer and chat template into tables for the C library (see docs/reference/text-tables.md)."""
