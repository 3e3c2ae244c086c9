"""Reading, auditing, extending and writing ONNX graphs."""
