"""Random graphs over the registry, compared with ONNX Runtime and with ONNX's own evaluator."""
