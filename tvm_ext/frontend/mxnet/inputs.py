"""Works out an input's type and shape, which a checkpoint seldom records, from what reads it."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

from tvm_ext.errors import Error
from tvm_ext.frontend.mxnet import elementwise, normalising
from tvm_ext.frontend.mxnet.attributes import Attributes
from tvm_ext.frontend.mxnet.checkpoint import Checkpoint
from tvm_ext.frontend.mxnet.params import DTYPES
from tvm_ext.frontend.mxnet.symbol import Node
from tvm_ext.ir.signature import Port

_IMAGE_ONLY = {"Crop", "LRN", "UpSampling"}
_IMAGE_ONLY |= {"_contrib_AdaptiveAvgPooling2D", "_contrib_BilinearResize2D"}
_KEEP_CHANNELS = {*elementwise.CONVERTERS, *normalising.NORMS, *_IMAGE_ONLY, "Pad", "Pooling"}
_KEEP_RANK = {*_KEEP_CHANNELS, "Concat", "slice", "slice_axis", "slice_like"}
_WEIGHTED = ("Convolution", "Convolution_v1", "Deconvolution", "FullyConnected")
_SPATIAL_NAMES = ("depth", "height", "width")


@dataclass
class _Findings:
    rank: int | None = None
    channels: int | None = None
    dtype: str | None = None


@dataclass(frozen=True)
class _Route:
    """What of the input is unchanged at a later node."""

    rank: bool = True
    channels: bool = True
    dtype: bool = True


def port(
    checkpoint: Checkpoint, variable: Node, shape: Sequence[int | None] | None, dtype: str | None
) -> Port:
    """What the caller gives wins, then what the variable declares. None is a symbolic size."""
    declared, found = Attributes(variable.attributes), _search(checkpoint, variable.name)
    code = declared.integer("__dtype__", -1, least=-1)
    if dtype is None and code >= len(DTYPES):
        raise Error(f"the input {variable.name!r} has the unknown type code {code}")
    dtype = dtype or (DTYPES[code] if code >= 0 else found.dtype) or "float32"
    if shape is None:
        shape = [size if size > 0 else None for size in declared.integers("__shape__", ())]
        shape = shape or [None] * (found.rank or 0)
        if not shape:
            raise Error(
                f"the shape of the input {variable.name!r} cannot be told from the weights: give "
                f"it, as in `tvm-ext convert --shape {variable.name}=1,3,64,64`"
            )
        if len(shape) == found.rank:
            shape[1] = shape[1] or found.channels
    sizes = (size or f"{variable.name}_{_axis_name(n, len(shape))}" for n, size in enumerate(shape))
    return Port(variable.name, dtype, tuple(sizes))


def _axis_name(axis: int, rank: int) -> str:
    if axis < 2:
        return ("batch", "channels")[axis]
    return _SPATIAL_NAMES[axis - rank] if rank <= 5 else f"axis{axis}"


def _search(checkpoint: Checkpoint, name: str) -> _Findings:
    """Follows the input as far as the first layers with weights."""
    nodes, found = checkpoint.symbol.nodes, _Findings()
    routes: dict[int, _Route] = {}
    for position, node in nodes.items():
        if node.is_variable and node.name == name:
            routes[position] = _Route()
        sources = node.inputs[:1] if node.op in _WEIGHTED else node.inputs
        route = next((routes[source] for source, _ in sources if source in routes), None)
        if route is None:
            continue
        # A faulty attribute is reported when its node is converted.
        with contextlib.suppress(Error):
            _examine(checkpoint, node, route, found)
        if node.op not in (*_WEIGHTED, "Embedding"):
            routes[position] = _onward(checkpoint, node, route, found)
    return found


def _onward(checkpoint: Checkpoint, node: Node, route: _Route, found: _Findings) -> _Route:
    # A flat input stands for every shape that Flatten would make equal to it.
    is_flat = node.op == "Flatten" and found.rank in (None, 2)
    keeps_channels = node.op in _KEEP_CHANNELS or is_flat
    if node.op in elementwise.BROADCASTING:
        names = (checkpoint.symbol.nodes[source].name for source, _ in node.inputs)
        keeps_channels = any(name in checkpoint.arrays for name in names)
    return _Route(
        route.rank and (node.op in _KEEP_RANK or is_flat),
        route.channels and keeps_channels,
        route.dtype and node.op not in elementwise.CASTS,
    )


def _examine(checkpoint: Checkpoint, node: Node, route: _Route, found: _Findings) -> None:
    attributes, rank = Attributes(node.attributes), None
    if node.op in _IMAGE_ONLY:
        rank = 4
    elif node.op == "FullyConnected":
        rank = 2
    elif kernel := attributes.integers("kernel", ()):
        rank = len(kernel) + 2
    if route.rank:
        found.rank = found.rank or rank
    if node.op not in _WEIGHTED or len(node.inputs) < 2:
        return
    weight = checkpoint.arrays.get(checkpoint.symbol.nodes[node.inputs[1][0]].name)
    if weight is None or weight.ndim < 2:
        return
    if route.dtype:
        found.dtype = found.dtype or weight.dtype.name
    if route.channels and rank == found.rank:
        grouped = weight.shape[1] * attributes.integer("num_group", 1, least=1)
        found.channels = found.channels or (
            weight.shape[0] if node.op == "Deconvolution" else grouped
        )
