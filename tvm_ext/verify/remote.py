"""The remote device that users hold: one that can also check a model."""

from typing import Any

from tvm_ext.rpc.config import DeviceLike
from tvm_ext.rpc.remote import RemoteDevice
from tvm_ext.verify.checking import Report, check


class Remote(RemoteDevice):
    """What `connect` returns. It holds the device only from a run until `release` or a compile."""

    def check(self, model: Any, **options: Any) -> Report:
        """`tvm_ext.check` on the device."""
        return check(model, device=self, **options)


def connect(device: DeviceLike) -> Remote:
    """A remote device, from a device file's path or name. Use it in a `with` block."""
    return Remote(device)
