"""Graph rewrites on onnx_ir, one a file."""
