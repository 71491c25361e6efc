"""WebGPU, through ONNX Runtime's plug-in provider."""
