"""The torch modules, run eagerly."""
