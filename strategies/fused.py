"""Implementations that each stand for a chain of operators."""

from tvm_ext.schedules.cpu.fused import attention, linear_loss, normalisation
from tvm_ext.strategies.cpu import attention as attention_tiles
from tvm_ext.strategies.cpu import linear_loss as linear_loss_tiles
from tvm_ext.strategies.table import ROLLING, THREADING, Implementation

IMPLEMENTATIONS = [
    Implementation(
        "attention",
        "online",
        attention.build,
        priority=20,
        condition=attention_tiles.objection,
        choices=attention_tiles.choices,
        fuses=True,
        knobs=THREADING | ROLLING,
    ),
    Implementation(
        "linear_loss",
        "online",
        linear_loss.build,
        priority=20,
        condition=linear_loss_tiles.objection,
        choices=linear_loss_tiles.choices,
        knobs=ROLLING,
    ),
    *(
        Implementation(x, "rows", normalisation.build, priority=20, fuses=True, knobs=THREADING)
        for x in ("normalisation", "root_mean_square")
    ),
]
