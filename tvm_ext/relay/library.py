"""A compiled model: building it, exporting it as a shared library, and loading it back."""

import functools
import json
import shutil
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from tvm_ext.compiler.codegen import Build
from tvm_ext.compiler.driver import Job
from tvm_ext.compiler.faults import owning_faults
from tvm_ext.errors import Error, NeedsStaticSizes, cause, choices
from tvm_ext.hardware import host
from tvm_ext.ir.signature import SEED
from tvm_ext.options import Options
from tvm_ext.options.records import Sources
from tvm_ext.passes.lower import guards, storage
from tvm_ext.relay import entry_points, graph_json, missing, target
from tvm_ext.relay.function import main_of
from tvm_ext.relay.machine import Machine
from tvm_ext.relay.manifest import Manifest, digest
from tvm_ext.runtime import gpus, pool
from tvm_ext.support import files

# Of a 64-bit ELF file: its architecture; where its sections are listed, in what size, how many.
_HEADER = struct.Struct("<18xH20xQ10xHH")
_ARCHITECTURES = {62: "x86_64", 183: "aarch64"}


class Library:
    """What `load_module` gives: `library["default"](device)` starts the model there."""

    def __init__(self, about: Manifest, module: Callable[[], Any]) -> None:
        self.about, self._module = about, module

    @staticmethod
    def of(given: Any) -> "Library":
        """From one of ours, or from the module that TVM or an RPC session loaded."""
        return given if isinstance(given, Library) else Library(Manifest.of(given), lambda: given)

    def start(self, device: Any) -> Machine:
        return Machine.start(self.about, self._module, device)

    def __getitem__(self, name: str) -> Callable[[Any], Machine]:
        if name != self.about.name:
            raise Error(
                f"the library has no model {name!r}: {choices(str(name), [self.about.name])}"
            )
        return self.start

    def get_graph_json(self) -> str:
        return self.about.graph

    def __getattr__(self, name: str) -> Any:
        return missing.refusing("library", ())(name)


class Built(Library):
    """What `relay.build` and `relay.vm.compile` give."""

    def __init__(
        self,
        mod: Any,
        goal: Any,
        driver: Any,
        params: Mapping[str, Any] | None,
        name: str,
        records: Sources | None = None,
    ) -> None:
        if not (isinstance(name, str) and name.isascii() and name.isidentifier()):
            raise Error(f"mod_name must be an identifier, not {name!r}")
        function = main_of(mod)
        resolved = target.resolve(goal, driver)
        weights = function.weights(params)
        job = Job(
            function.source(weights),
            resolved,
            Options(records=records),
            limits=gpus.local_limits(goal),
        )
        # A script's level, and the passes that it disables, were meant for Relay's.
        context = tvm.transform.PassContext(
            instruments=[*tvm.transform.PassContext.current().instruments]
        )
        try:
            with context:
                lowered = job.lower(job.signature)
        except NeedsStaticSizes as error:
            if job.signature.is_static:
                raise
            raise Error(f"{error}: give every size of {job.signature.describe()}") from None
        main, inputs = lowered["main"], {port.name for port in job.signature.inputs}
        if any(param.name == SEED for param in main.params):
            raise Error("Relay's calls have no seed for random operators: use tvm_ext.compile")
        with context, owning_faults():
            guarded = guards.insert(lowered, host.memory_limit(), job.platform.device != "cpu")
            self._build = Build(storage.to_virtual_machine(guarded.mod), job.target, ())
        about = Manifest(
            name,
            job.signature,
            job.platform,
            guarded.checked,
            tuple(key for key in params or () if key not in inputs),
            isinstance(main.ret_ty, relax.TupleType),
            graph_json.describe(lowered),
            {key: digest(values) for key, values in weights.items()},
        )
        super().__init__(about, self._build.module)
        self.lib = self.mod = self.module = self
        self.graph_json = about.graph

    def get_lib(self) -> "Built":
        return self

    def get_params(self) -> dict[str, Any]:
        """None is left to set: the weights are inside the library."""
        return {}

    def __iter__(self) -> Iterator[Any]:
        """Older scripts unpack `graph, lib, params`."""
        return iter((self.graph_json, self, {}))

    @property
    def virtual_devices(self) -> str:
        """The host, then each memory scope in use, as Relay's virtual machine listed them."""
        kind = tvm_ffi.device(self.about.platform.device).dlpack_device_type()
        scopes = json.loads(self.graph_json)["attrs"]["storage_scope"][1]
        pairs = dict.fromkeys([(1, ""), *((int(kind), scope) for scope in scopes)])
        return "".join(
            f"VM VirtualDevice[{n}]: device type {number}, id 0 and mem_scope {scope}\n"
            for n, (number, scope) in enumerate(pairs)
        )

    def _get_virtual_devices(self) -> str:
        return self.virtual_devices

    def export_library(
        self,
        file_name: files.PathLike,
        fcompile: Callable[..., Any] | None = None,
        addons: Sequence[str] | None = None,
        **kwargs: Any,
    ) -> None:
        """Writes a shared library, or for a name that ends in `.tar` the files to link."""
        files.check_destination(file_name, ())
        link = _with_only(fcompile, kwargs) if fcompile else None
        code = entry_points.source(self.about)
        root = tvm_ffi.get_global_func("runtime.CSourceModuleCreate")(code, "cc", [], [])
        for part in self._build.parts():
            root.import_module(part)
        with files.temporary_folder() as folder:
            linked = Path(folder, f"library{Path(file_name).suffix}")
            options = {"workspace_dir": str(folder), "addons": list(addons or ()), **kwargs}
            try:
                root.export_library(str(linked), fcompile=link, **options)
            except (RuntimeError, ValueError, TypeError, OSError) as error:
                raise Error(
                    f"{file_name}: linking failed; it needs the target's C++ compiler, from CXX, "
                    f"cc= or fcompile=: {cause(error)}"
                ) from None
            with files.atomic(file_name) as partial:
                shutil.copy(linked, partial)


def _with_only(fcompile: Callable[..., Any], given: Mapping[str, Any]) -> Callable[..., Any]:
    """TVM adds include paths to `options`, which `ndk.create_shared` then takes for all its own."""

    @functools.wraps(fcompile)  # TVM reads attributes of the function
    def link(output: str, objects: list[str], **options: Any) -> Any:
        if not given.get("options"):
            options.pop("options", None)
        return fcompile(output, objects, **options)

    return link


def load_module(path: files.PathLike, fmt: str = "") -> Library:
    """Opens what `export_library` wrote. It is native code: load only what you trust."""
    source = files.existing_file(path)
    pool.install()
    # The loader would hand back an earlier library of the same path.
    with files.temporary_folder() as folder:
        copy = Path(folder, "library.tar" if source.suffix == ".tar" else "library.so")
        shutil.copy(source, copy)
        try:
            if copy.suffix == ".so":
                _check_header(copy.read_bytes())
            return Library.of(tvm.runtime.load_module(str(copy)))
        except Error as error:
            raise Error(f"{source}: {error}") from None
        except (RuntimeError, ValueError, OSError) as error:
            raise Error(f"{source}: cannot be loaded: {cause(error)}") from None


def _check_header(binary: bytes) -> None:
    """The loader calls a foreign library missing, and crashes on a truncated one."""
    if binary.startswith(b"PK"):
        raise Error("is an archive: a .tvmx file goes to tvm_ext.load")
    if not binary.startswith(b"\x7fELF\x02\x01"):
        return
    kind, start, size, count = _HEADER.unpack_from(binary.ljust(_HEADER.size, b"\xff"))
    if len(binary) < start + size * count:  # the table of sections, which comes last
        raise Error("is cut short")
    if (built := _ARCHITECTURES.get(kind)) not in (None, host.architecture()):
        raise Error(f"was compiled for {built}, and this machine is {host.architecture()}")
