"""Exports a module with either of PyTorch's exporters."""

import torch

EXPORTERS = ["torchscript", "dynamo"]


def export(module, inputs, exporter, folder, dynamic=None):
    """`dynamic` gives, for some inputs, a name for each axis that may vary."""
    path, dynamic = folder / "model.onnx", dynamic or {}
    options = {"dynamo": False, "dynamic_axes": dynamic}
    if exporter == "dynamo":
        options = {"dynamic_shapes": tuple(dynamic.get(name) for name in inputs)}
    arguments = tuple(inputs.values())
    torch.onnx.export(
        module.eval(), arguments, path, input_names=list(inputs), verbose=False, **options
    )
    return path
