"""From a model to a program: import, choose and schedule kernels, build."""

import dataclasses
import logging
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import tvm
from tvm import relax
from tvm.target import Target

from tvm_ext.compiler import codegen, packing, templates
from tvm_ext.compiler.faults import owning_faults
from tvm_ext.compiler.objects import Objects
from tvm_ext.errors import Error, noting_warnings, warn
from tvm_ext.frontend.onnx import importer, onnx_file
from tvm_ext.hardware import host, targets
from tvm_ext.ir.learned import Learned
from tvm_ext.ir.signature import FAULTS, MEMORY_LIMIT, SEED, Port, Signature
from tvm_ext.ir.tensors import Expr, dims_of, dtype_of, has_shape
from tvm_ext.options import Options
from tvm_ext.passes import notes, pipeline
from tvm_ext.passes.lower import guards, parts, storage
from tvm_ext.passes.lower.constants import is_loaded
from tvm_ext.passes.lower.kernels import FAULT_RECORD, Expecting
from tvm_ext.passes.lower.weights import as_parameters, returning
from tvm_ext.runtime.artifact import Contents
from tvm_ext.runtime.gpus import local_limits
from tvm_ext.runtime.program import Platform, Program
from tvm_ext.runtime.vm import FORGET
from tvm_ext.support import progress

_log = logging.getLogger(__name__)


def platform_of(target: Target) -> Platform:
    device = "cpu" if target.kind.name == "llvm" else str(target.kind.name)
    return Platform(targets.architecture(target), tuple(sorted(targets.features(target))), device)


class Job:
    """A model and its options, from which a program can be built for any input sizes."""

    def __init__(
        self,
        model: onnx_file.Source | tvm.IRModule,
        target: targets.TargetLike,
        options: Options | None = None,
        memory_limit: int | None = None,
        linker: Sequence[str] = (),
        cached: bool = False,
        limits: Mapping[str, int] | None = None,
    ) -> None:
        """`limits` are an OpenCL device's, as attributes of its target."""
        if linker and not shutil.which(linker[0]):
            raise Error(
                f"the cross compiler {linker[0]!r} was not found: install it, or set its path"
            )
        self._linker, self._cached = linker, cached
        self._memory_limit = host.memory_limit(memory_limit)
        self.target = targets.within(targets.target(target), limits or local_limits(target))
        self.options = options or Options()
        if isinstance(model, tvm.IRModule):
            self.proto, self._module = None, model
            self.signature = _relax_signature(model)
        else:
            self.proto = onnx_file.read(model)
            self.signature = onnx_file.signature(self.proto)
        types = _relax_types(model) if self.proto is None else onnx_file.element_types(self.proto)
        is_quantised = {"int8", "uint8"} & types or self.options.precision == "int16"
        if isinstance(target, str) and not is_quantised:
            self.target = targets.for_floats(self.target)
        self.platform = platform_of(self.target)

    def imported(self, signature: Signature) -> tvm.IRModule:
        _log.info("importing the model for %s", signature.describe())
        if self.proto is not None:
            is_gpu = self.platform.device != "cpu"
            with owning_faults():
                return importer.convert(self.proto, signature, self._memory_limit, is_gpu)
        pinned = {port.name: port.shape or () for port in signature.inputs}
        return _pin(self._module, self.signature, pinned)

    def lower(self, signature: Signature) -> tvm.IRModule:
        """The module after our pipeline."""
        return self._lowered(self.imported(signature))

    def _lowered(self, mod: tvm.IRModule, expect: Expecting | None = None) -> tvm.IRModule:
        _log.info("choosing and scheduling kernels")
        with owning_faults():
            return pipeline.scheduled(mod, self.target, self.options, expect)

    def build(
        self,
        signature: Signature,
        lowered: tvm.IRModule | None = None,
        entry: Callable[[str], Path] | None = None,
    ) -> Program:
        """`entry` gives the place in the cache for a program that any weights can use."""
        generator = Objects(self.target, self._cached)
        try:
            if lowered is not None:
                return self._program(signature, lowered, generator)
            mod = self.imported(signature)
            # A GPU's library holds its weights.
            if self.platform.device != "cpu":
                return self._program(signature, self._lowered(mod, generator.expect), generator)
            learned = Learned(mod)
            template = templates.Template(learned, entry) if entry and learned.tensors else None
            return templates.filled(self._bare(signature, learned, template, generator), learned)
        finally:
            generator.stop()

    def _bare(
        self,
        signature: Signature,
        learned: Learned,
        template: templates.Template | None,
        generator: Objects,
    ) -> Program:
        """The program without its learned weights."""
        if template and (found := template.fetch()):
            for message in found.notes["warnings"]:
                warn(message)
            return found.programs[0]
        with learned.in_use(), noting_warnings() as warned:
            lowered = self._lowered(learned.hidden, generator.expect)
            program = self._program(signature, lowered, generator)
        if template:
            bare = Contents(signature, self.platform, str(self.target), [program], None)
            template.store(dataclasses.replace(bare, notes={"warnings": warned}))
        return program

    def _program(self, signature: Signature, mod: tvm.IRModule, generator: Objects) -> Program:
        is_gpu, large = self.platform.device != "cpu", list[Expr]()
        _log.info("building %d kernels", len(mod.functions) - 1)
        progress.reached("planning memory")
        messages = {x.fault for x in notes.listed(mod)} - {""}
        copied = storage.shared_outputs(mod["main"])
        settings = [SEED] * any(param.name == SEED for param in mod["main"].params)
        with owning_faults():
            guarded = guards.insert(mod, self._memory_limit, is_gpu)
            mod, limits = as_parameters(guarded.mod, guarded.limit.same_as)
            limit = len(mod["main"].params) - 1 if limits else None
            if messages:
                # Over RPC a machine gets a copy of the record, so it has to give that back.
                mod, _ = as_parameters(returning(mod, FAULT_RECORD), FAULT_RECORD.same_as)
            # A GPU's constants leave the host's memory when they are loaded.
            if not is_gpu:
                mod, large = as_parameters(mod, is_loaded)
                mod = storage.with_empty_function(mod, FORGET)
            split = parts.Split(mod, is_replayable=False)
            if self.platform.device == "cuda":
                split = parts.split(mod, limit, has_record=bool(messages))
            final = storage.to_virtual_machine(split.mod, is_gpu)
            weights, loaders = packing.planned(large)
            final.update(tvm.IRModule(loaders))
            built = codegen.build(final, self.target, self._linker, generator)
        return Program(
            signature,
            self.platform.device,
            copied,
            guarded.checked,
            built.module,
            built.binary,
            weights,
            (*settings, *[MEMORY_LIMIT] * len(limits), *[FAULTS] * bool(messages)),
            tuple(sorted(messages)),
            split.is_replayable,
            split.parts,
        )


def _relax_types(mod: tvm.IRModule) -> set[str]:
    """Those of main's tensors. Kernels that were scheduled for bytes may hold dot products."""
    tensors: list[Expr] = []
    relax.analysis.post_order_visit(mod["main"], tensors.append)
    return {dtype_of(x) for x in tensors if has_shape(x)}


def _relax_signature(mod: tvm.IRModule) -> Signature:
    if "main" not in mod or not isinstance(mod["main"], relax.Function):
        raise Error("the module has no Relax function called 'main'")
    main, ports = mod["main"], []
    names: dict[tvm.ir.Var, str] = {}
    for param in (param for param in main.params if param.name != SEED):
        if not has_shape(param) or not all(isinstance(n, int | tvm.ir.Var) for n in dims_of(param)):
            raise Error(
                f"the parameter {param.name!r} must be a tensor with numbers or variables as sizes"
            )
        for dim in dims_of(param):
            if not isinstance(dim, int) and dim not in names:
                names[dim] = (
                    f"{dim.name}#{len(names)}" if dim.name in names.values() else str(dim.name)
                )
        shape = tuple(dim if isinstance(dim, int) else names[dim] for dim in dims_of(param))
        ports.append(Port(str(param.name), dtype_of(param), shape))
    results = main.ret_ty.fields if isinstance(main.ret_ty, relax.TupleType) else [main.ret_ty]
    if not all(isinstance(result, relax.TensorType) for result in results):
        raise Error("'main' must return a tensor or a flat tuple of tensors")
    return Signature(tuple(ports), tuple(f"output{n}" for n in range(len(results))))


def _pin(
    mod: tvm.IRModule, signature: Signature, shapes: Mapping[str, tuple[int | str, ...]]
) -> tvm.IRModule:
    values = {
        dim: size
        for param, port in zip(mod["main"].params, signature.inputs)
        for dim, size in zip(dims_of(param), shapes[port.name])
        if isinstance(size, int) and not isinstance(dim, int)
    }
    return relax.transform.BindSymbolicVars(values, "main")(mod) if values else mod
