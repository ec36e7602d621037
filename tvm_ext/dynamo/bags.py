"""`embedding_bag` as a gather and a scatter, which can be differentiated as they are."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tvm_ext.dynamo.operators.checks import require


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Any:
    """PyTorch's own function checks the arguments, and takes the rare ones."""
    options = max_norm, norm_type, scale_grad_by_freq, mode, sparse, per_sample_weights
    usual = functional.embedding_bag(
        input, weight, offsets, *options, include_last_offset, padding_idx
    )
    if max_norm is not None or scale_grad_by_freq or sparse or not usual.numel():
        return usual
    ids, count = input.reshape(-1).long(), usual.shape[0]
    places, counts = torch.arange(ids.shape[0]), torch.ones_like(ids, dtype=torch.bool)
    if input.ndim == 2 or offsets is None:
        bags = places // input.shape[-1]
    else:
        require(offsets[0] == 0, "the first offset is not 0")
        require((offsets.diff() >= 0) & (offsets[1:] <= ids.shape[0]), "the offsets do not fit")
        starts = places.new_zeros(ids.shape[0] + 1).scatter_add(
            0, offsets.long(), torch.ones_like(offsets).long()
        )
        bags = (starts[:-1].cumsum(0) - 1).clamp(max=count - 1)
    if padding_idx is not None:
        counts = ids != padding_idx % weight.shape[0]
    rows = functional.embedding(ids, weight).to(torch.promote_types(weight.dtype, torch.float32))
    rows = rows if per_sample_weights is None else rows * per_sample_weights.reshape(-1, 1)
    # What is padding goes into a last bag, which is dropped.
    bags, empty = torch.where(counts, bags, count), rows.new_zeros(count + 1, rows.shape[1])
    how = "amax" if mode == "max" else mode
    return empty.scatter_reduce(0, bags[:, None].expand_as(rows), rows, how, include_self=False)[
        :count
    ].to(weight.dtype)
