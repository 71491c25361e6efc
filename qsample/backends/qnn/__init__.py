"""The back end for Qualcomm's NPUs, through ONNX Runtime's QNN provider."""
