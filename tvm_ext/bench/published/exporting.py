"""Writes one of `networks` as an ONNX file. The arguments are a model's name and the path."""

import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import nn
from torch.nn.utils import parametrize

from tvm_ext.bench.published import networks
from tvm_ext.bench.published.table import MODELS, Exported
from tvm_ext.verify.reference import Inputs

_LEGACY_OPSET = 17
_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.ConvTranspose1d, nn.ConvTranspose2d)
_BIAS_SPREAD = 0.1


def export(source: Exported, example: Inputs, path: Path) -> None:
    """No axis of `example` that may vary has the size 1, which the exporters would fix."""
    arguments = tuple(torch.from_numpy(array) for array in example.values())
    with warnings.catch_warnings(), torch.no_grad(), torch.random.fork_rng():
        warnings.simplefilter("ignore")
        torch.manual_seed(0)
        module = getattr(networks, source.network)().eval()
        if not source.trained:
            draw_weights(module, arguments)
        if source.legacy:
            options = {"dynamo": False, "opset_version": _LEGACY_OPSET, "dynamic_axes": source.axes}
        else:
            shapes = torch.export.ShapesCollection()
            for name, argument in zip(example, arguments):
                shapes[argument] = dict.fromkeys(source.axes.get(name, ()), torch.export.Dim.AUTO)
            options = {"dynamic_shapes": shapes.dynamic_shapes(module, arguments)}
        torch.onnx.export(
            module,
            arguments,
            path,
            input_names=list(example),
            external_data=False,
            verbose=False,
            **options,
        )


def draw_weights(module: nn.Module, arguments: Sequence[torch.Tensor]) -> None:
    """Scales each layer to outputs of unit spread: with the defaults a deep model gives zeros."""

    def rescale(layer: nn.Module, inputs: object, output: torch.Tensor) -> torch.Tensor:
        spread = output.std()
        for parameter in layer.parameters():
            parameter /= spread
        return output / spread

    hooks = []
    for layer in [x for x in module.modules() if isinstance(x, _LAYERS)]:
        if parametrize.is_parametrized(layer):
            parametrize.remove_parametrizations(layer, "weight")
        nn.init.kaiming_normal_(layer.weight)
        if layer.bias is not None:
            layer.bias.normal_(std=_BIAS_SPREAD)
        hooks.append(layer.register_forward_hook(rescale))
    module(*arguments)
    for hook in hooks:
        hook.remove()


def main(name: str, path: str) -> None:
    model = MODELS[name]
    assert isinstance(model.source, Exported)
    export(model.source, model.inputs(len(model.sizes) - 1), Path(path))


if __name__ == "__main__":
    main(*sys.argv[1:])
