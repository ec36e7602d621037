"""From MXNet's checkpoints to ONNX, with no MXNet installed."""
