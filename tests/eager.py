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
