"""ONNX Runtime: its CPU provider, and its CUDA and TensorRT providers."""
