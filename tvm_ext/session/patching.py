"""Makes ONNX Runtime's sessions ours.

Its class is changed in place, so names that were imported earlier, and subclasses, follow. A
session that is ours holds one of our class, and hands every call to that.
"""

import functools
import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import tvm_ext
from tvm_ext.errors import Error, cause
from tvm_ext.support import real_onnxruntime

_OURS = "_tvm_ext_session"
_KEYWORDS = ("sess_options", "providers", "provider_options")  # its others only tune it


class Patch:
    """What `patch_onnxruntime` returns. It ends with a `with` block, if it is used in one."""

    current: "Patch | None" = None

    def __init__(self, strict: bool) -> None:
        self.strict, self._before = strict, Patch.current

    def __enter__(self) -> None:
        """It is in force already."""

    def __exit__(self, *exception: object) -> None:
        Patch.current = self._before


def patch_onnxruntime(*, strict: bool = False) -> Patch:
    """From now on, each `onnxruntime.InferenceSession` that is made runs on tvm-ext.

    A model that tvm-ext refuses is left to ONNX Runtime with a warning, or raises if `strict`.
    """
    _install()
    Patch.current = Patch(strict)
    return Patch.current


@functools.cache
def _install() -> None:
    from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession, IOBinding

    for name in (x for x in dir(InferenceSession) if not x.startswith("_")):
        setattr(InferenceSession, name, _delegating(name, getattr(InferenceSession, name)))
    InferenceSession.__init__ = _starting(InferenceSession.__init__)
    InferenceSession.__getattr__ = _private_attribute
    IOBinding.__new__ = staticmethod(_new_binding)


def _delegating(name: str, real: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(real)
    def method(session: Any, /, *arguments: Any, **keywords: Any) -> Any:
        ours = session.__dict__.get(_OURS)
        if ours is None:
            return real(session, *arguments, **keywords)
        return getattr(ours, name)(*arguments, **keywords)

    return method


def _private_attribute(session: Any, name: str) -> Any:
    if _OURS not in session.__dict__ or name.startswith("__"):
        raise AttributeError(f"{type(session).__name__!r} object has no attribute {name!r}")
    return getattr(session.__dict__[_OURS], name)


def _new_binding(kind: type, session: Any = None) -> Any:
    """Python skips `__init__` for an object of another class."""
    ours = getattr(session, _OURS, session)
    return (
        ours.io_binding() if type(ours).__module__.startswith("tvm_ext.") else object.__new__(kind)
    )


def _starting(real: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(real)
    def start(session: Any, /, path_or_bytes: Any, *arguments: Any, **keywords: Any) -> None:
        patch = Patch.current
        session.__dict__.pop(_OURS, None)
        if patch is None or real_onnxruntime.is_wanted.get():
            return real(session, path_or_bytes, *arguments, **keywords)
        name = (
            os.fspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else "a model"
        )
        taken = {key: value for key, value in keywords.items() if key in _KEYWORDS}
        try:
            ours = tvm_ext.InferenceSession(path_or_bytes, *arguments, **taken)
        except Error as error:
            if patch.strict:
                raise
            refusal = cause(error)
        else:
            if not patch.strict:
                ours._substitute = _Substitute(name, path_or_bytes, *arguments, **keywords)
            session.__dict__[_OURS] = ours
            return None
        # A model that it refuses too gets its own error, and no warning.
        real(session, path_or_bytes, *arguments, **keywords)
        return _warn(name, refusal)

    return start


class _Substitute:
    """ONNX Runtime, for a model that turns out to be refused only when it runs."""

    def __init__(self, name: str, /, *arguments: Any, **keywords: Any) -> None:
        self._name = name
        self._session = functools.cache(lambda: real_onnxruntime.session(*arguments, **keywords))

    def __call__(self, refusal: Error, feeds: Mapping[str, Any]) -> tuple[Any, list[Any]]:
        try:
            run = functools.partial(self._session().run, None)
            outputs = run(feeds)
        except Exception:  # the inputs are at fault, then
            raise refusal from None
        _warn(self._name, cause(refusal))
        return run, outputs


def _warn(name: str, reason: str) -> None:
    warnings.warn(f"tvm-ext leaves {name} to ONNX Runtime: {reason}", stacklevel=3)
