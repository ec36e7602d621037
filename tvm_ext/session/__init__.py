"""A stand-in for ONNX Runtime's `InferenceSession`."""
