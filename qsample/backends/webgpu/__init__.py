"""The back end for WebGPU, through ONNX Runtime's plug-in provider."""
