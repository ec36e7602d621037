"""Start an RPC server on a device, or a tracker that shares out servers."""

import argparse
import ipaddress
import json
import logging
import os
import signal
import sys

from tvm_ext.cli.output import Outcome
from tvm_ext.errors import Error
from tvm_ext.rpc import config

_log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tracker", action="store_true", help="start a tracker, not a server")
    parser.add_argument(
        "--host", default=config.LOOPBACK, help="the address to listen on (default %(default)s)"
    )
    parser.add_argument(
        "--port",
        type=int,
        help=f"default {config.SERVER_PORT}, or {config.TRACKER_PORT} for a tracker; 0 picks one",
    )
    parser.add_argument("--key", help="the name that clients ask for (default: RPC_DEVICE_KEY)")
    parser.add_argument("--join", type=_address, metavar="HOST:PORT", help="a tracker to join")
    # For local devices: the key is read from standard input, whose end stops the server.
    parser.add_argument("--attached", action="store_true", help=argparse.SUPPRESS)


def _address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 1 << 16:
        raise argparse.ArgumentTypeError(f"{text!r} is not like 127.0.0.1:9190")
    return host.strip("[]"), int(port)


def execute(args: argparse.Namespace) -> Outcome:
    from tvm_ext.rpc import server

    if args.tracker and (args.key or args.join):
        raise Error("--key and --join are for a server, not a tracker")
    key = args.key or os.environ.get("RPC_DEVICE_KEY", "")
    if args.attached:
        key = sys.stdin.readline().strip()
        server.exit_when(lambda: os.read(0, 1), lambda: os.kill(os.getpid(), signal.SIGTERM))
    config.check_key(key, with_tracker=bool(args.join))
    role, usual = (
        ("tracker", config.TRACKER_PORT) if args.tracker else ("server", config.SERVER_PORT)
    )
    with server.listen(args.host, usual if args.port is None else args.port) as listener:
        address, port = listener.getsockname()[:2]
        server.prepare()
        is_private = ipaddress.ip_address(address).is_loopback
        _log.warning(
            "%s can run any code on %s: there is no login or encryption%s",
            "every user of this machine" if is_private else "ANYONE who can reach this port",
            "the servers that join" if args.tracker else "it",
            "" if is_private else ", so prefer loopback and an SSH tunnel",
        )
        data = {"role": role, "host": address, "port": port}
        print(json.dumps(data) if args.json else f"{role} on {address}:{port}", flush=True)
        if args.tracker:
            server.track(listener)
        else:
            server.serve(listener, key, args.join)
    return Outcome({}, "")
