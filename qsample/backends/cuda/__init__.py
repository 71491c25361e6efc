"""The CUDA driver, which every back end on an NVIDIA GPU uses."""
