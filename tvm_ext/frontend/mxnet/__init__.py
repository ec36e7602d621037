"""Converts MXNet checkpoints to ONNX."""
