"""An interrupt passes through, and our own fault is reported as ours. Neither is cached."""

import contextlib
import signal
import time

import pytest
from graphs import Graph

import tvm_ext
from tvm_ext.frontend.onnx import validity
from tvm_ext.passes.lower import kernels

# One runs while importing, and the other within a callback from one of TVM's passes.
PLACES = [(validity, "check"), (kernels, "call_kernel")]


def product():
    g = Graph()
    g.MatMul(g.input(g.normal(2, 3), ["rows", 3]), g.normal(3, 3))
    return g


def raising(kind):
    def fail(*args):
        raise kind("planted")

    return fail


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("raised", "seen", "text"),
    [(KeyboardInterrupt, KeyboardInterrupt, None), (KeyError, tvm_ext.Error, "a fault in tvm-ext")],
)
def test_only_a_refusal_leads_to_the_fallback(place, raised, seen, text, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(seen, match=text):
        patch.setattr(*place, raising(raised))
        product().compile()
    product().verify()


@pytest.mark.parametrize("delay", [0, 60])
def test_an_interrupt_that_is_swallowed_still_ends_the_compile(delay, monkeypatch, cache_folder):
    """TVM's bindings do that while they make or delete an object."""
    call = kernels.call_kernel

    def swallowing(*args):
        with contextlib.suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        for _ in range(delay * 100):
            time.sleep(0.01)
        return call(*args)

    monkeypatch.setattr(kernels, "call_kernel", swallowing)
    before, start = signal.signal(signal.SIGINT, signal.default_int_handler), time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        product().compile()
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert time.monotonic() - start < 30 and not list(cache_folder.glob("models/*.tvmx"))
