"""Every use of a name that TVM keeps private, so that a new release of TVM breaks one file."""

import socket
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

# Each function imports what it needs, since an RPC server runs without the compiler.
if TYPE_CHECKING:
    import tvm
    from tvm import relax


def begin_block(builder: "relax.BlockBuilder", dataflow: bool = True) -> None:
    (builder._begin_dataflow_block if dataflow else builder._begin_binding_block)()


def end_block(builder: "relax.BlockBuilder") -> Any:
    return builder._end_block()


def bytecode(mod: "tvm.IRModule") -> "tvm.runtime.Module":
    """The virtual machine's code for a lowered module, without the kernels."""
    from tvm import relax

    builder = relax.ExecBuilder()
    relax.vm_build._vmcodegen(builder, mod)
    return builder.get().mod


def run_tracker(listener: socket.socket) -> None:
    from tvm.rpc import base, tracker

    tracker._tracker_server(listener, base.random_key("tracker"))


def accept_sessions(
    listener: socket.socket, key: str, tracker: tuple[str, int] | None, serve: Callable[..., None]
) -> None:
    """TVM's loop of greetings, which hands each client to `serve` in place of its own function."""
    from tvm.rpc import server

    server._serving = serve
    server._listen_loop(listener, listener.getsockname()[1], key, tracker, None, None)


def run_session(client: socket.socket, folder: Any) -> None:
    """Answers one client until it leaves. Its uploads go to `folder`, one of TVM's."""
    from tvm.rpc import server

    server._serve_loop(client, None, folder)


def set_type(expr: Any, ty: Any) -> None:
    """Gives a new expression its type, which spares a second inference."""
    from tvm import relax

    relax.expr._update_type(expr, ty)
