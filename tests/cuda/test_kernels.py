"""What only CUDA has: tensor cores in each precision, and accesses of 16 bytes."""

import re

import cases
import numpy as np
import onnx
import pytest
from graphs import BFLOAT16, Graph, assert_agrees, skip_unless_usable

import tvm_ext
from tvm_ext.frontend.onnx import onnx_file
from tvm_ext.hardware import nvcc


@pytest.fixture(autouse=True)
def on_cuda(monkeypatch):
    skip_unless_usable("cuda")
    monkeypatch.setattr(Graph, "target", "cuda")


def layer(operator, dtype="float32", channels=40):
    g = Graph()
    x = g.input(g.normal(2, channels, 5, 9, dtype=dtype), ["n", channels, 5, "w"])
    weights = g.normal(channels, 70, 3, 3, dtype=dtype)
    if operator == "einsum":
        g.Einsum(x, weights[..., 0, 0], equation="bchw,cd->bdhw")
    else:
        g.ConvTranspose(x, weights, strides=[2, 2])
    return g


@pytest.mark.parametrize("operator", ["conv_transpose", "einsum"])
@pytest.mark.parametrize(
    ("dtype", "precision", "implementation", "error"),
    [
        ("float32", "plain", "tiled", (0, 1e-6)),
        ("float32", "split", "tensor_cores", (0, 1e-6)),
        ("float32", "split-bf16", "tensor_cores", (1e-6, 1e-5)),
        ("float32", "tf32", "tensor_cores", (1e-4, 6e-4)),
        ("float16", "split", "tensor_cores", (0, 6e-4)),
        (BFLOAT16, "split", "tensor_cores", (0, 5e-3)),
    ],
)
def test_each_precision_has_its_error(operator, dtype, precision, implementation, error):
    g = layer(operator, dtype)
    assert g.kernels(precision=precision)[0].implementation == implementation
    got, wanted = (x[0].astype(float) for x in (g.run(precision=precision), g.expected()))
    assert error[0] <= np.linalg.norm(got - wanted) / np.linalg.norm(wanted) < error[1]


def test_a_long_sum_of_positive_terms_does_not_drift():
    g = Graph()
    g.MatMul(g.input(np.abs(g.normal(16, 16384))), np.abs(g.normal(16384, 16)))
    np.testing.assert_allclose(g.run()[0], g.expected()[0], rtol=2e-6)


@pytest.mark.parametrize("precision", ["split", "split-bf16", "tf32"])
def test_infinities_and_nans_are_where_the_definition_puts_them(precision):
    g, largest = Graph(), np.finfo(np.float32).max
    a, b = g.normal(16, 24), g.normal(24, 16) * 1000
    a[:5, 0], a[5, 1:3] = [np.inf, -np.inf, np.nan, 0, 0], np.inf
    b[0, :3], b[3], a[4, 3] = [0, np.inf, -np.inf], b[3] / 1e5, -largest
    g.MatMul(g.input(a), b)
    (got,), (wanted,) = g.run(precision=precision), g.expected()
    np.testing.assert_array_equal(*(np.where(np.isfinite(x), 0, x) for x in (got, wanted)))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_turings_code_in_a_portable_file(dtype, monkeypatch):
    assemble = nvcc.fatbin
    monkeypatch.setattr(nvcc, "fatbin", lambda source, names: assemble(source, names[:1]))
    layer("conv_transpose", dtype).verify(cache=False)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("length", [64, 67])
def test_memory_bound_kernels_move_sixteen_bytes(dtype, length, monkeypatch):
    assemble, sources = nvcc.fatbin, []
    monkeypatch.setattr(nvcc, "fatbin", lambda *x: sources.append(x[0]) or assemble(*x))
    g = Graph()
    x = g.input(g.normal(3, 40, length, dtype=dtype), ["n", 40, length])
    outputs = [g.Softmax(x), g.Tanh(x), g.Transpose(x, perm=[0, 2, 1])]
    outputs += [g.SoftmaxCrossEntropyLoss(g.Reshape(x, [-1, length]), np.arange(120) % length)]
    outputs += [g.LayerNormalization(x, g.normal(length, dtype=dtype))]
    outputs += [g.ConvTranspose(x, g.normal(40, 1, 8, dtype=dtype), group=40, strides=[8])]
    g.verify(*outputs, cache=False)
    kernels = sources[0].split('extern "C" __global__')[1:]
    wide = {re.search(r"(\w+)_kernel", x)[1] for x in kernels if "uint4" in x}
    assert len(wide) >= 6, wide


def test_an_unknown_precision_is_refused():
    with pytest.raises(tvm_ext.Error, match="no precision is called 'tf'"):
        layer("einsum").compile(precision="tf")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_tiny_constants_keep_their_digits(dtype):
    g = Graph()
    slope = np.float32(1e-20 / 3)
    g.LeakyRelu(g.input(np.array([-1, 2], dtype)), alpha=float(slope))
    np.testing.assert_array_equal(g.run()[0], [-slope, 2])


UNARY = "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid"
UNARY += " HardSwish IsInf IsNaN LeakyRelu Log Mish Neg Reciprocal Relu Round Selu Sigmoid Sign Sin"
UNARY += " Sinh Softplus Softsign Sqrt Tan Tanh BitwiseNot Not"
BINARY = "Add Sub Mul Div Mod Pow Min Max Equal Less GreaterOrEqual BitwiseAnd BitwiseXor And PRelu"


@pytest.mark.parametrize("dtype", [*cases.FLOATS[4:], "int8", "uint16", "int32", "uint64", "bool"])
def test_every_element_wise_operator_in_each_type(dtype):
    """The CPU's results stand for the right ones: other tests hold those against ONNX's."""
    g = Graph()
    values = np.abs(g.normal(2, 37)) + 1.5 * (g.normal(2, 37) > 0) + ("float" not in dtype)
    a, b = (g.input(x.astype(BFLOAT16 if dtype == "bfloat16" else dtype)) for x in values)
    name = {"float32": "float", "float64": "double"}.get(dtype, dtype)
    outputs = []
    for op_type in (*UNARY.split(), *BINARY.split()):
        schema = onnx.defs.get_schema(op_type, g.opset)
        if f"tensor({name})" in schema.type_constraints[0].allowed_type_strs:
            fmod = 1 if op_type == "Mod" and "float" in dtype else None
            outputs.append(
                getattr(g, op_type)(*[a, b][: 1 + (op_type in BINARY.split())], fmod=fmod)
            )
    assert outputs and dtype in onnx_file.element_types(g.model(*outputs))
    assert_agrees(g.run(*outputs), g.run(*outputs, target="cpu"))
