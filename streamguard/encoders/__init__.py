"""Speaker encoders: the catalog, loading, calibration, and conversion between torch and ONNX."""
