"""Reading and exporting ONNX graphs."""
