"""Puts the channels last in a kernel of one formula, as for pooling, padding or resizing."""

from tvm import s_tir, tirx

from tvm_ext.ir.channels_last import to_last
from tvm_ext.schedules.dsl.builder import SCHEDULED


def with_channels_last(func: tirx.PrimFunc, rank: int) -> tirx.PrimFunc | None:
    """Every tensor of that rank is transposed, and the channels become the innermost loop."""
    if func.attrs.get(SCHEDULED) or not isinstance(func.body, s_tir.SBlockRealize):
        return None
    plan = s_tir.Schedule(func, error_render_level="none")
    blocks = plan.get_child_blocks(plan.get_sblock(func.body.block.name_hint))
    if len(blocks) != 1:
        return None

    def moving(count: int) -> tirx.IndexMap:
        order = [*to_last(rank), *range(rank, count)]
        return tirx.IndexMap.from_func(lambda *index: [index[n] for n in order], ndim=count)

    block = plan.get(blocks[0])
    accesses = [("read", n, x) for n, x in enumerate(block.reads)] + [("write", 0, block.writes[0])]
    places = [(kind, n) for kind, n, x in accesses if len(x.region) == rank]
    tensors = [x for x in func.params if tirx.is_buffer_var(x) and len(x.shape) == rank]
    if len(places) != len(tensors) or len(block.iter_vars) < rank:
        return None
    try:
        for place in places:
            plan.transform_layout(blocks[0], place, moving(rank), assume_injective_transform=True)
        plan.transform_block_layout(blocks[0], moving(len(block.iter_vars)))
    except s_tir.ScheduleError:
        return None
    return plan.mod["main"].without_attr("global_symbol")
