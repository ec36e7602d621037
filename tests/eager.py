"""Compares `torch.compile(backend="tvm_ext")` with PyTorch's eager results."""

import warnings

import torch
from torch.utils._pytree import tree_leaves


def normal(*shape):
    return torch.randn(shape)


def agree(function, *calls, tolerance=None, **options):
    """A warning fails, so the results are from our kernels. Gives the compiled function."""
    compiled = torch.compile(function, backend="tvm_ext", **options)
    for arguments in calls:
        with torch.no_grad(), warnings.catch_warnings():
            warnings.filterwarnings("error", "tvm-ext leaves|the model is compiled again")
            results, expected = (tree_leaves(f(*arguments)) for f in (compiled, function))
        for n, (result, wanted) in enumerate(zip(results, expected, strict=True)):
            bound = tolerance or (2e-5 if wanted.dtype == torch.float32 else None)
            torch.testing.assert_close(
                result,
                wanted,
                rtol=bound,
                atol=bound,
                equal_nan=True,
                msg=f"result {n}: {{}}".format,
            )
    return compiled


def gradients(function, arguments, wanted):
    """The results, and the gradients of a weighted sum of them."""
    results = tree_leaves(function(*arguments))
    generator = torch.Generator().manual_seed(0)
    trained = [x for x in results if x.requires_grad]
    given = [torch.randn(x.shape, generator=generator).to(x.dtype) for x in trained]
    return [*results, *torch.autograd.grad(trained, wanted, given, materialize_grads=True)]


def agree_in_training(function, *calls, tolerance=1e-10, modules=(), **options):
    """As `agree`, with the gradients of the arguments and of the parameters."""
    compiled = torch.compile(function, backend="tvm_ext", **options)
    modules = [function] if isinstance(function, torch.nn.Module) else modules
    for arguments in calls:
        wanted = [x for x in arguments if x.requires_grad]
        wanted += [x for module in modules for x in module.parameters()]
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "tvm-ext leaves|the model is compiled again")
            results, expected = (gradients(f, arguments, wanted) for f in (compiled, function))
        torch.testing.assert_close(
            results, expected, rtol=tolerance, atol=tolerance, equal_nan=True
        )
    return compiled
