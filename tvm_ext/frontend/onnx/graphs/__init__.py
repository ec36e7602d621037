"""Writing ONNX graphs, and cutting smaller ones out of them."""
