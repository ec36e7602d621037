"""Runs PyTorch's own samples of operators and layers, `op_db` and `module_db`, through us.

It is a program, since importing the database changes PyTorch's global settings. It prints a line
for each operator and type, with the reason if it was left to PyTorch, and fails if one is wrong.
"""

import argparse
import collections
import copy
import logging
import math
import random
import re
import sys
import warnings
from types import SimpleNamespace

import torch
from eager import gradients
from torch.testing._internal import common_methods_invocations as database
from torch.testing._internal.common_modules import module_db
from torch.utils import _pytree as trees

from tvm_ext.dynamo.backend import Backend
from tvm_ext.dynamo.running import Runner

TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 3e-2, torch.float16: 4e-3, torch.float64: 1e-7}
# Their values are noise, or whatever the memory held.
UNDEFINED = re.compile(
    r"empty|rand|dropout|bernoulli|multinomial|normal$|normal\.|uniform|cauchy|exponential$"
    r"|geometric|rrelu|lowrank|fractional|resize_|multi_head"
)
runs = collections.Counter()
reasons = []  # why graphs of the present case were left to PyTorch


def name_of(op):
    return ".".join(filter(None, (op.name, getattr(op, "variant_test_name", ""))))


def as_function(op, samples):
    """A function of all the samples' tensors, so that one compile serves them, and the tensors."""
    leaves, layout = trees.tree_flatten(
        [(x.input, x.args, x.kwargs) for x in samples], lambda x: isinstance(x, torch.Size)
    )
    tensors = [x for x in leaves if torch.is_tensor(x)]
    others, call = [None if torch.is_tensor(x) else [x] for x in leaves], op.get_op()

    def function(*given):
        rest = iter(given)
        calls = trees.tree_unflatten([x[0] if x else next(rest) for x in others], layout)
        return [call(first, *args, **named) for first, args, named in calls]

    return function, tensors


def outcome(function, tensors, backend=None):
    """The results and then the inputs, which may have been written to. Or else the exception."""
    torch.compiler.reset()
    try:
        tensors = [copy.deepcopy(x) if x.layout == torch.strided else x for x in tensors]
        call = torch.compile(function, backend=backend, dynamic=False) if backend else function
        with torch.no_grad():
            return trees.tree_leaves([call(*tensors), tensors])
    except Exception as error:
        return error


def difference(got, wanted, **options):
    if isinstance(got, Exception):
        return f"{type(got).__name__}: {got}"
    for ours, theirs in zip(got, wanted, strict=True):
        if not torch.is_tensor(theirs):
            if ours != theirs and theirs == theirs:
                return f"{ours} is not {theirs}"
            continue
        bound = TOLERANCES.get(getattr(ours, "dtype", None))
        try:
            torch.testing.assert_close(
                ours, theirs, rtol=bound, atol=bound, equal_nan=True, **options
            )
        except AssertionError as error:
            return str(error)
    return None


def corners(op, dtype):
    """The samples of an element-wise operator hold ordinary values only."""
    if "polynomial" in op.name:  # eager takes a step for each degree
        return []
    if dtype.is_floating_point:
        sizes = [0, 1e-30, 1e-6, 0.5, 1, 1.5, 2, 3, 30, 100, 1e4, 1e30, math.inf, math.nan]
    else:
        sizes = [0, 1, 2, 3, 63, 64, 2**24 + 1, 2**31, 2**53 + 1, 2**63 - 1]
    x = torch.tensor([sign * size for size in sizes for sign in (1, -1)], dtype=dtype)
    if isinstance(op, database.UnaryUfuncInfo):
        return [database.SampleInput(x, kwargs=op.sample_kwargs("cpu", dtype, x)[0])]
    if isinstance(op, database.BinaryUfuncInfo):
        y = x[x != 0] if op.rhs_make_tensor_kwargs.get("exclude_zero") else x
        if op.name in ("fmod", "remainder"):  # eager's vector code gives NaN where x / y overflows
            y = y[(y == 0) | ~(y.abs() < 1e-8)]
        named = op.sample_kwargs("cpu", dtype, x)[0]
        return [database.SampleInput(x[:, None].clone(), args=(y,), kwargs=named)]
    return []


def wrong_values(op, dtype, count, seed):
    torch.manual_seed(seed)
    samples = [x for x in op.sample_inputs("cpu", dtype) if not x.kwargs.get("dropout_p")]
    samples = random.Random(seed).sample(samples, min(count, len(samples)))
    if op.name == "topk":  # which of equal values it picks is undefined
        for x in (sample.input for sample in samples):
            x.copy_(torch.randperm(x.numel()).view(x.shape) - x.numel() // 2)
    samples += corners(op, dtype)
    fault = fault_among(op, dtype, samples)
    if fault or runs or len(samples) < 2:
        return fault
    # One sample may have taken the others with it to PyTorch.
    return next(filter(None, (fault_among(op, dtype, [x]) for x in samples)), None)


def fault_among(op, dtype, samples):
    function, tensors = as_function(op, samples)
    if isinstance(wanted := outcome(function, tensors), Exception):
        return None
    got = outcome(function, tensors, "tvm_ext")
    if UNDEFINED.search(name_of(op)) and not isinstance(got, Exception):
        return None
    fault = difference(got, wanted)
    if fault and dtype == torch.bfloat16:  # eager rounds between its steps, and we may not
        exact = outcome(function, [x.float() if x.dtype == dtype else x for x in tensors])
        if not isinstance(exact, Exception) and not isinstance(got, Exception):
            # Each result on its own, since those that are left to PyTorch round as eager does.
            rest = [n for n, x in enumerate(exact) if difference([got[n]], [x], check_dtype=False)]
            fault = difference([got[n] for n in rest], [wanted[n] for n in rest])
    # Some samples go wrong before any backend is called.
    return fault if fault and not difference(outcome(function, tensors, "eager"), wanted) else None


def with_gradients(function, tensors, backend=None):
    """As `outcome`, for the results and the gradients of a weighted sum of them."""
    torch.compiler.reset()
    try:
        call = torch.compile(function, backend=backend, dynamic=False) if backend else function
        wanted = [x for x in tensors if x.requires_grad]
        wanted += function.parameters() if isinstance(function, torch.nn.Module) else []
        return gradients(call, tensors, wanted)
    except Exception as error:
        return error


def fault_in_training(function, tensors, name):
    if isinstance(wanted := with_gradients(function, tensors), Exception):
        return None
    got = with_gradients(function, tensors, "tvm_ext")
    if UNDEFINED.search(name.lower()) and not isinstance(got, Exception):
        return None
    fault = difference(got, wanted)
    # Some samples go wrong in PyTorch's own tracing.
    is_traced_right = fault and not difference(
        with_gradients(function, tensors, "aot_eager"), wanted
    )
    return fault if is_traced_right else None


def wrong_gradients(op, count, seed):
    torch.manual_seed(seed)
    samples = op.sample_inputs("cpu", torch.float64, requires_grad=True)
    samples = [x for x in samples if not x.kwargs.get("dropout_p")]
    samples = random.Random(seed).sample(samples, min(count, len(samples)))
    return fault_in_training(*as_function(op, samples), name_of(op))


class Layers(torch.nn.ModuleList):
    def forward(self, *tensors):
        return self.call(*tensors)


def wrong_layer(info, kind, count, seed):
    torch.manual_seed(seed)
    trains = kind == "training"
    samples = info.module_inputs_func(info, "cpu", torch.float64, trains, training=trains)
    samples = [x for x in samples if x.forward_input and x.constructor_input]
    samples = random.Random(seed).sample(samples, min(count, len(samples)))
    made = (
        info.module_cls(*x.constructor_input.args, **x.constructor_input.kwargs) for x in samples
    )
    layers = Layers(made).double().train(trains)
    for module in layers.modules():
        if isinstance(module, torch.nn.Dropout | torch.nn.MultiheadAttention):
            module.p = module.dropout = 0.0
    calls = [
        SimpleNamespace(input=n, args=x.forward_input.args, kwargs=x.forward_input.kwargs)
        for n, x in enumerate(samples)
    ]
    op = SimpleNamespace(get_op=lambda: lambda n, *args, **named: layers[n](*args, **named))
    layers.call, tensors = as_function(op, calls)
    if trains:
        return fault_in_training(layers, tensors, name_of(info))
    if isinstance(wanted := outcome(layers, tensors), Exception):
        return None
    got = outcome(layers, tensors, "tvm_ext")
    return None if UNDEFINED.search(name_of(info).lower()) else difference(got, wanted)


def missed_errors(op):
    for case in op.error_inputs("cpu") if op.error_inputs_func else ():
        call = as_function(op, [case.sample_input])
        raises = (isinstance(outcome(*call, x), Exception) for x in (None, "tvm_ext"))
        if next(raises) and not next(raises):
            return f"it does not raise {case.error_regex!r}"
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--share", type=int, nargs=2, default=(0, 1), metavar=("N", "OF"))
    parser.add_argument("--only", default="", help="a pattern of 'name type'")
    parser.add_argument("--samples", type=int, default=6, help="of each operator and type")
    parser.add_argument("--seed", type=int, default=0)
    args, run = parser.parse_args(), Runner.run
    Runner.run = lambda *arguments: runs.update(["ours"]) or run(*arguments)
    # Its seeding cannot be traced, so the operators that it wraps would never reach a backend.
    database.wrapper_set_seed = lambda call, *arguments, **named: call(*arguments, **named)
    warnings.simplefilter("ignore")
    Backend._warn = lambda _, what, reason: reasons.append(reason)
    logging.disable()  # PyTorch logs each sample that its tracing refuses
    kinds = ["float32", "int64", "bfloat16", "errors"]
    cases = [
        (op, kind)
        for op in database.op_db
        for kind in kinds
        if re.search(args.only, f"{name_of(op)} {kind}")
        if (
            op.error_inputs_func
            if kind == "errors"
            else op.supports_dtype(getattr(torch, kind), "cpu")
        )
    ]
    trained = [
        op
        for op in database.op_db
        if op.supports_autograd and op.supports_dtype(torch.float64, "cpu")
    ]
    more = [
        *((op, "gradients") for op in trained),
        *((x, y) for x in module_db for y in ("training", "inference")),
    ]
    cases += [(op, kind) for op, kind in more if re.search(args.only, f"{name_of(op)} {kind}")]
    random.Random(args.seed).shuffle(cases)
    verdicts = collections.Counter()
    for op, kind in cases[args.share[0] :: args.share[1]]:
        print(name_of(op), kind, end=": ", flush=True)
        runs.clear()
        reasons.clear()
        if kind == "errors":
            fault = missed_errors(op)
        elif kind == "gradients":
            fault = wrong_gradients(op, args.samples, args.seed)
        elif kind in ("training", "inference"):
            fault = wrong_layer(op, kind, args.samples, args.seed)
        else:
            fault = wrong_values(op, getattr(torch, kind), args.samples, args.seed)
        verdict = "wrong" if fault else "left" if not runs else "in part" if reasons else "compiled"
        verdicts[verdict] += 1
        print(verdict, " ".join((fault or "; ".join(set(reasons))).split())[:300], flush=True)
    print(dict(verdicts), "of", len(cases))
    return bool(verdicts["wrong"])


if __name__ == "__main__":
    sys.exit(main())
