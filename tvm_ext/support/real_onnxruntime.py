"""ONNX Runtime's own session, whatever has been patched in its place."""

import contextvars
from typing import Any

is_wanted = contextvars.ContextVar("the real session is wanted", default=False)


def session(*arguments: Any, **keywords: Any) -> Any:
    # A program that assigns to `onnxruntime.InferenceSession` leaves this name alone.
    from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

    token = is_wanted.set(True)
    try:
        return InferenceSession(*arguments, **keywords)
    finally:
        is_wanted.reset(token)
