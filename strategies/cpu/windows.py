"""The windows of planes that the direct convolutions may use."""

from tvm_ext.hardware.machine import Machine, item_bytes
from tvm_ext.schedules.cpu.conv.geometry import Geometry, Tiling
from tvm_ext.schedules.dsl.index import ceil_div, clamp, product

# Elements in a plane of the window: the range of the largest, and the sizes tried below that one.
_LARGEST_PLANE, _LARGEST_SYMBOLIC_PLANE = (128, 4096), 1024
_PLANE_STEPS, _PLANE_RATIO, _SMALLEST_PLANE = 14, 0.75, 16


def capacities(geometry: Geometry, machine: Machine) -> list[int]:
    """Plane sizes worth trying: from the one whose window fills half of L2, downwards."""
    fitting = machine.l2_bytes // 2 // (geometry.window_planes * item_bytes(geometry.dtype))
    largest = clamp(fitting, *_LARGEST_PLANE)
    if not geometry.static:
        # That leaves several tiles to share when the input is small.
        largest = min(largest, _LARGEST_SYMBOLIC_PLANE)
    shrinking = (int(largest * _PLANE_RATIO**step) for step in range(_PLANE_STEPS))
    sizes = [size for size in shrinking if size >= _SMALLEST_PLANE]
    outputs = [axis.out_size for axis in geometry.axes]
    if not all(isinstance(size, int) for size in outputs):
        return sizes
    width = machine.lanes(geometry.dtype)
    by_tile = {tuple(geometry.tiling(outputs, size, width).tile): size for size in sizes}
    return list(by_tile.values())


def fill_cycles(geometry: Geometry, tiling: Tiling, machine: Machine) -> float:
    """For one window."""
    costs, width = machine.core.window, machine.lanes(geometry.dtype)
    rows = geometry.window_planes * product(tiling.window[:-1])
    # Past a step of two, a row is gathered lane by lane.
    per_vector = costs.vector if geometry.axes[-1].step <= 2 else width
    return float(costs.start + rows * (costs.row + per_vector * ceil_div(tiling.window[-1], width)))


def window_share(geometry: Geometry, tiling: Tiling, machine: Machine) -> float:
    """The part of L2 that a window takes from the weights and the outputs."""
    elements = geometry.window_planes * product(tiling.window)
    return float(elements * item_bytes(geometry.dtype) / machine.l2_bytes)
