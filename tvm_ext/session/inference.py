"""`InferenceSession`."""

import contextlib
import functools
import logging
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tvm_ext.errors import Error, choices
from tvm_ext.runtime import pool
from tvm_ext.runtime.failures import Stopped
from tvm_ext.session import errors, opening, settings, values
from tvm_ext.session.binding import IOBinding
from tvm_ext.session.describing import ModelMetadata, NodeArg
from tvm_ext.session.engine import Engine, WrongInput
from tvm_ext.session.errors import BadArgument
from tvm_ext.session.profiling import Profile

_log = logging.getLogger(__name__)

_COMPILING = ("shapes", "force", "records", "winograd", "precision", "memory_limit", "cache")
_WITHOUT_EFFECT = ("disabled_optimizers", "enable_fallback", "read_config_from_model")

Providers = Sequence[Any] | None
ProviderOptions = Sequence[Mapping[str, Any]] | None
Names = Sequence[str] | None
Run = Callable[[Mapping[str, Any]], list[Any]]


class InferenceSession:
    """Stands in for `onnxruntime.InferenceSession`. It may be run from several threads at once.

    Args:
        path_or_bytes: An ONNX or `.tvmx` file, or the bytes of one.
        sess_options: Our `SessionOptions` or ONNX Runtime's.
        providers: The first that can be used decides between the CPU and CUDA.
        provider_options: A dict for each provider, of which only `device_id` is read.
        **kwargs: Keywords of `tvm_ext.compile`, such as `records`.
    """

    # Under the patch: gives the run of a session of ONNX Runtime's, for inputs that we refuse.
    _substitute: Callable[[Error, Mapping[str, Any]], tuple[Run, list[Any]]] | None = None

    def __init__(
        self,
        path_or_bytes: opening.Given,
        sess_options: Any = None,
        providers: Providers = None,
        provider_options: ProviderOptions = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | os.PathLike | bytes):
            kind = type(path_or_bytes).__name__
            raise BadArgument(f"expected a model's path or bytes, not a {kind}")
        for name in kwargs.keys() - {*_COMPILING, *_WITHOUT_EFFECT}:
            raise BadArgument(f"the option {name!r} is not supported: {choices(name, _COMPILING)}")
        # Programs read ONNX Runtime's private attributes of these names.
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        self._sess_options = settings.defaults() if sess_options is None else sess_options
        self._profile = None
        if getattr(sess_options, "enable_profiling", False):
            prefix = getattr(sess_options, "profile_file_prefix", "onnxruntime_profile_")
            self._profile = Profile(prefix)
        self._profiling_start_time_ns = self._profile.start if self._profile else 0
        self._compiling = {name: kwargs[name] for name in _COMPILING if name in kwargs}
        try:
            self._compiling["threads"] = settings.threads_of(self._sess_options)
            self._compiling |= settings.place_of(providers, provider_options)
            with self._event("session_initialization"):
                self._opened = opening.opened(path_or_bytes, sess_options, self._compiling)
                self._start()
        except Error as error:
            raise errors.of_loading(error).with_traceback(error.__traceback__) from None
        described = self._opened.described
        self._inputs_meta, self._outputs_meta = described.inputs, described.outputs
        self._overridable_initializers, self._model_meta = described.overridable, described.metadata
        self._places = {port.name: n for n, port in enumerate(described.outputs)}

    def _start(self) -> None:
        self._engine = Engine(self._opened, self._compiling)
        self._run: Run = self._engine.run
        self._provider_options: dict[str, dict[str, str]] = {settings.CPU: {}}
        if self._engine.target == "cuda":
            own = {"device_id": str(self._compiling["gpu"])}
            self._provider_options = {settings.CUDA: own} | self._provider_options
        self._providers = list(self._provider_options)

    def _event(self, name: str) -> contextlib.AbstractContextManager[None]:
        return self._profile.event(name) if self._profile else contextlib.nullcontext()

    def run(
        self, output_names: Names, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """The outputs of these names, or all of them."""
        try:
            places = self._places_of(output_names) if output_names else None
            try:
                if run_options is None and self._profile is None:
                    outputs = self._run(input_feed)
                else:
                    outputs = self._watched(self._run, input_feed, run_options)
            except Error as error:
                if not self._substitute or isinstance(error, BadArgument | WrongInput | Stopped):
                    raise
                self._run, outputs = self._substitute(error, input_feed)
        except Error as error:
            raise errors.of_running(error).with_traceback(error.__traceback__) from None
        return [outputs[n] for n in places] if places else outputs

    def _places_of(self, names: Sequence[str]) -> list[int]:
        if type(names) is not list and isinstance(names, str | Mapping):
            raise BadArgument(f"output_names must be a list or None, not a {type(names).__name__}")
        try:
            return [self._places[name] for name in names]
        except KeyError as error:
            (name,) = error.args
            known = choices(str(name), self._places)
            raise Error(f"the model has no output called {name!r}: {known}") from None

    def _watched(self, run: Run, feeds: Mapping[str, Any], run_options: Any) -> list[Any]:
        def is_terminated() -> bool:
            return bool(getattr(run_options, "terminate", False))

        if not is_terminated():
            stopping = pool.stopping_when(is_terminated)
            with contextlib.suppress(Stopped), self._event("model_run"), stopping:
                return run(feeds)
        raise Stopped("the run was ended, since run_options.terminate is set")

    def run_async(
        self,
        output_names: Names,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], None],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Another thread calls `callback` with the outputs, `user_data` and any error's text."""
        feeds = dict(input_feed)

        def work() -> None:
            try:
                outputs, message = self.run(output_names, feeds, run_options), ""
            except Exception as error:
                outputs, message = [], str(error)
            try:
                callback(outputs, user_data, message)
            except Exception:
                _log.exception("the callback of run_async failed")

        _background().submit(work)

    def run_with_ort_values(
        self, output_names: Names, input_dict_ort_values: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """As `run`, with OrtValues for arrays."""
        outputs = self.run(output_names, input_dict_ort_values, run_options)
        return list(map(values.ort_value, outputs))

    def run_with_ortvaluevector(
        self,
        run_options: Any,
        feed_names: Sequence[str],
        feeds: Any,
        fetch_names: Sequence[str],
        fetches: Any,
        fetch_devices: Any,
    ) -> None:
        """Appends the outputs to `fetches`, on the CPU."""
        from onnxruntime import OrtValue

        given = {name: OrtValue(feeds[n]) for n, name in enumerate(feed_names)}
        for value in self.run_with_ort_values(fetch_names, given, run_options):
            fetches.push_back(value._get_c_value())

    def io_binding(self) -> IOBinding:
        """Ties memory to inputs and outputs, for `run_with_iobinding`."""
        return IOBinding(self._opened.described, self._compiling["gpu"], self._engine.state)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        """Runs on what is bound."""
        if getattr(iobinding, "described", None) is not self._opened.described:
            raise BadArgument("the binding must come from this session's io_binding()")
        try:
            run = functools.partial(self.run, run_options=run_options)
            iobinding._run(run, functools.partial(self._watched, run_options=run_options))
        except Error as error:
            raise errors.of_running(error).with_traceback(error.__traceback__) from None

    def create_ortvalue_from_shape_and_type(self, *arguments: Any, **keywords: Any) -> Any:
        """As `OrtValue.ortvalue_from_shape_and_type`."""
        from onnxruntime import OrtValue

        return OrtValue.ortvalue_from_shape_and_type(*arguments, **keywords)

    def get_inputs(self) -> list[NodeArg]:
        """Each input's `name`, `type` and `shape`."""
        return list(self._inputs_meta)

    def get_outputs(self) -> list[NodeArg]:
        """Each output's `name`, `type` and `shape`."""
        return list(self._outputs_meta)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default."""
        return list(self._overridable_initializers)

    def get_modelmeta(self) -> ModelMetadata:
        """The model's names, descriptions, version and `custom_metadata_map`."""
        return self._model_meta

    def get_session_options(self) -> Any:
        """Those that the session was made with."""
        return self._sess_options

    def get_providers(self) -> list[str]:
        """The provider in use comes first, and the CPU's is always listed."""
        return self._providers

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """For each provider, the options that have an effect."""
        return self._provider_options

    def set_providers(
        self, providers: Providers = None, provider_options: ProviderOptions = None
    ) -> None:
        """Compiles the model for the first that can be used, unless it runs there already."""
        before, place = self._compiling, settings.place_of(providers, provider_options)
        if before | place == before:
            return
        if self._opened.loaded:
            warnings.warn("a saved model stays where it was compiled for", stacklevel=2)
            return
        try:
            self._compiling = before | place
            self._start()
        except Error as error:
            self._compiling = before
            raise errors.of_loading(error) from None

    def get_input_memory_infos(self) -> list[Any]:
        """Inputs are taken from the CPU's memory."""
        return [_cpu_memory() for _ in self._inputs_meta]

    def get_output_memory_infos(self) -> list[Any]:
        """Outputs are given in the CPU's memory."""
        return [_cpu_memory() for _ in self._outputs_meta]

    def get_input_epdevices(self) -> list[Any]:
        """The CPU, for each input."""
        import onnxruntime

        cpu = next((x for x in onnxruntime.get_ep_devices() if x.ep_name == settings.CPU), None)
        return [cpu] * len(self._inputs_meta)

    def get_profiling_start_time_ns(self) -> int:
        """0 without `enable_profiling`."""
        return self._profiling_start_time_ns

    def end_profiling(self) -> str:
        """Writes the trace that `enable_profiling` asked for, and gives its path."""
        profile, self._profile = self._profile, None
        return profile.write() if profile else ""

    def get_provider_graph_assignment_info(self) -> list[Any]:
        """No node is assigned to a provider of ONNX Runtime's."""
        return []

    def get_tuning_results(self) -> list[Any]:
        """None of ONNX Runtime's kind. Ours are the `records` of `tvm_ext.tune`."""
        return []

    def set_tuning_results(self, results: Sequence[Any], *, error_on_invalid: bool = False) -> None:
        """They are about ONNX Runtime's kernels, so none is valid here."""
        if results and error_on_invalid:
            raise errors.of_running(
                Error("ONNX Runtime's tuning results do not apply: pass records")
            )

    def set_ep_dynamic_options(self, options: Mapping[str, str]) -> None:
        """Without effect, as for ONNX Runtime's CPU provider."""

    def release_captured_graph(self, graph_annotation_id: int = 0) -> None:
        """Without effect: our CUDA graphs never hold the caller's memory."""

    def enable_fallback(self) -> None:
        """Without effect: a run never moves to another provider."""

    def disable_fallback(self) -> None:
        """Without effect: a run never moves to another provider."""


@functools.cache
def _background() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_name_prefix="tvm_ext.run_async")


os.register_at_fork(after_in_child=_background.cache_clear)


def _cpu_memory() -> Any:
    import onnxruntime

    arena = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR
    default = onnxruntime.OrtMemType.DEFAULT
    return onnxruntime.OrtMemoryInfo("Cpu", arena, 0, default)
