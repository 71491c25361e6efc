"""qsample's own CPU kernels."""
