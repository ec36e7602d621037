"""Walking ONNX graphs, writing them, and cutting smaller ones out of them."""
