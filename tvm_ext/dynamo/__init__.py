"""The backend of `torch.compile`: ATen graphs are written as ONNX, and compiled as that."""
