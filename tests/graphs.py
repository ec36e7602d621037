"""Builds small ONNX models, and compares their compiled form with the float64 reference."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper, numpy_helper

import tvm_ext
from tvm_ext.compiler.driver import Job
from tvm_ext.frontend.onnx import onnx_file
from tvm_ext.options import Options
from tvm_ext.passes import notes
from tvm_ext.runtime import gpus
from tvm_ext.verify.reference.compare import compare
from tvm_ext.verify.reference.evaluator import evaluator
from tvm_ext.verify.reference.ort import onnx_runtime

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
# One operator rounds once or a few times, so these are far tighter than `check` is on a model.
RTOL = {"float64": 1e-12, "float32": 2e-5, "float16": 3e-3, "bfloat16": 2e-2}
SPLIT_RTOL = 6e-5  # of float32 in two halves, on tensor cores


class Graph:
    """`g.Relu(x, alpha=1)` adds a node and gives its output's name. Arrays become initializers."""

    target = "cpu"  # the fixture `each_target` changes it

    def __init__(self, opset=22, seed=0):
        self.opset, self.random = opset, np.random.default_rng(seed)
        self.nodes, self.initializers, self.infos, self.feeds = [], [], [], {}

    def normal(self, *shape, dtype="float32"):
        return np.asarray(self.random.standard_normal(shape)).astype(dtype)

    def input(self, array, shape=None, name=None):
        """`shape` may name symbolic sizes."""
        array, name = np.asarray(array), name or f"x{len(self.feeds)}"
        code = helper.np_dtype_to_tensor_dtype(array.dtype)
        self.infos.append(helper.make_tensor_value_info(name, code, shape or array.shape))
        self.feeds[name] = array
        return name

    def __getattr__(self, op_type):
        def add(*inputs, name=None, outputs=1, **attributes):
            name = name or f"{op_type}_{len(self.nodes)}"
            results = [f"{name}:{n}" for n in range(outputs)]
            names = [x if isinstance(x, str) else self._constant(x) for x in inputs]
            given = {key: value for key, value in attributes.items() if value is not None}
            self.nodes.append(helper.make_node(op_type, names, results, name, **given))
            return results[0] if outputs == 1 else results

        return add

    def _constant(self, array):
        name = f"c{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(np.asarray(array), name))
        return name

    def model(self, *outputs):
        """The outputs default to those of the last node."""
        infos = map(helper.make_empty_tensor_value_info, outputs or self.nodes[-1].output)
        graph = helper.make_graph(self.nodes, "test", self.infos, infos, self.initializers)
        opsets = [helper.make_opsetid("", self.opset)]
        opsets += [helper.make_opsetid(x, 1) for x in {node.domain for node in self.nodes} if x]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def compile(self, *outputs, **options):
        skip_unless_usable(Graph.target, onnx_file.element_types(self.model(*outputs)))
        return tvm_ext.compile(self.model(*outputs), **{"target": Graph.target, **options})

    def run(self, *outputs, **options):
        return self.compile(*outputs, **options).run(self.feeds)

    def expected(self, *outputs):
        return evaluator(self.model(*outputs))(self.feeds)

    def verify(self, *outputs, rtol=None, atol=None, by_size=False, **options):
        """Compiles, runs and compares. Returns the compiled model.

        A model that cannot be built for symbolic sizes is compiled again for each run's, which
        would hide a broken symbolic build. So that is a failure, unless `by_size` expects it.
        """
        compiled = self.compile(*outputs, **options)
        built = list(compiled._contents.programs)
        assert_agrees(compiled.run(self.feeds), self.expected(*outputs), rtol, atol)
        fell_back = len(compiled._contents.programs) > len(built)
        assert fell_back == by_size, f"compiled for the sizes of the run: {fell_back}"
        return compiled

    def peer(self, *outputs):
        """What ONNX Runtime gives."""
        return onnx_runtime(self.model(*outputs).SerializeToString(), 1, exact=True)(self.feeds)

    def verify_with_peer(self, *outputs, rtol=None, atol=None, **options):
        """As `verify`, for what ONNX's evaluator lacks."""
        compiled = self.compile(*outputs, **options)
        assert_agrees(compiled.run(self.feeds), self.peer(*outputs), rtol, atol)
        return compiled

    def kernels(self, *outputs, **options):
        return kernels(self.model(*outputs), **{"target": Graph.target, **options})


def skip_unless_usable(target, dtypes=()):
    kind = tvm_ext.target(target).kind.name
    try:
        found = {} if kind == "llvm" else gpus.describe(kind)
    except tvm_ext.Error as error:
        pytest.skip(str(error))
    for dtype, extension in (("float16", "cl_khr_fp16"), ("float64", "cl_khr_fp64")):
        if dtype in dtypes and extension not in found.get("extensions", extension):
            pytest.skip(f"{found['name']} has no {dtype}")


def kernels(model, target="cpu", **options):
    job = Job(model, target, Options(**options))
    return notes.listed(job.lower(job.signature))


def assert_agrees(outputs, expected, rtol=None, atol=None):
    assert len(outputs) == len(expected)
    for got, wanted in zip(outputs, expected):
        tolerance = RTOL.get(wanted.dtype.name, 0) if rtol is None else rtol
        if Graph.target == "cuda" and wanted.dtype == np.float32 and tolerance:
            tolerance = max(tolerance, SPLIT_RTOL)
        result = compare("output", got, wanted, tolerance, atol)
        assert not result.fault, result
