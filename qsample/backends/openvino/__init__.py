"""The back end for OpenVINO, on Intel's CPUs, GPUs and NPUs."""
