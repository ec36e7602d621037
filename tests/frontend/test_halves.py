"""Half-precision graphs keep float32 between their nodes, as under ONNX Runtime."""

import dataclasses

import numpy as np
import onnx.parser
import pytest
from graphs import BFLOAT16, Graph, assert_agrees, skip_unless_usable
from tvm import relax

import tvm_ext
from tvm_ext.frontend.onnx import registry
from tvm_ext.verify import checking
from tvm_ext.verify.reference.evaluator import evaluator
from tvm_ext.verify.reference.ort import onnx_runtime

HOPPER = {"kind": "cuda", "arch": "sm_90"}
h = np.float16


def spelled_norm(g, x, is_centred=True):
    centred = g.Sub(x, g.ReduceMean(x, axes=[-1])) if is_centred else x
    variance = g.ReduceMean(g.Pow(centred, h(2)), axes=[-1])
    return g.Div(centred, g.Sqrt(g.Add(variance, h(1e-5))))


def outliers(g, width=16):
    x = g.normal(2, width, dtype=h)
    x[:, 3] = 8000  # both its square and the variance overflow
    return g.input(x)


@pytest.mark.parametrize("target", ["cpu", "opencl"])
@pytest.mark.parametrize(("is_centred", "width"), [(True, 16), (True, 5), (False, 16)])
def test_a_spelled_out_normalisation(target, is_centred, width):
    skip_unless_usable(target)
    g = Graph(13)
    spelled_norm(g, outliers(g, width), is_centred)
    assert_agrees(tvm_ext.compile(g.model(), target).run(g.feeds), g.peer())


def test_a_phase_keeps_its_digits(each_target):
    g = Graph()
    turns = g.Cast(g.input(np.float32([[2.5, 11.5, 40]])), to=onnx.TensorProto.FLOAT16)
    g.Sin(g.Transpose(g.Mul(g.Transpose(turns), h(1885))))
    assert_agrees(g.run(), [h(np.sin(np.float32([[2.5, 11.5, 40]]) * 1885))])


def test_a_product_on_a_cpu_does_not_round():
    g = Graph()
    x, weights = (np.abs(g.normal(n, 64, dtype=h)) * h(99) for n in (3, 64))
    g.Div(g.MatMul(g.input(x), weights), h(1000))
    g.verify_with_peer()


@pytest.mark.parametrize(
    "nodes",
    [
        "a = Cast<to=10>(x) y = Cast<to=1>(a)",
        "a = Cast<to=10>(x) b = Mul(a, h) y = Cast<to=1>(b)",
        "a = Cast<to=10>(i) b = Mul(a, h) y = Cast<to=1>(b)",
        "a = Cast<to=10>(x) b = Reshape(a, s) c = Mul(b, h) y = Cast<to=1>(c)",
        "a = Mul(h, h) b = Cast<to=7>(a) y = Cast<to=1>(b)",
        "a = Mul(h, h) b = Reshape(a, s) c = Div(b, h) y = Cast<to=1>(c)",
        "y = Cast<to=1>(b) b = Abs(a) a = Cast<to=10>(x)",
    ],
)
def test_casts_round_where_those_of_onnx_runtime_do(nodes):
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 18]>'
        "g (float[2] x, float16[2] h, int64[2] i) => (float[2] y) <int64[1] s = {-1}>"
        f"{{ {nodes} }}"
    )
    feeds = {"x": np.float32([2049, 1e5]), "h": h([3, 1001]), "i": np.int64([2049, 100_000])}
    expected = onnx_runtime(model.SerializeToString())(feeds)
    np.testing.assert_array_equal(tvm_ext.compile(model).run(feeds), expected)
    if not nodes.startswith("y"):
        np.testing.assert_array_equal(evaluator(model)(feeds), expected)


def test_a_body_gets_and_gives_the_declared_type():
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 18]>
    g (float16[2] x, bool c) => (float16[2] y) {
        a = Mul(x, x)
        b = If(c) <then_branch = t () => (float16[2] p) { q = Mul(a, a) p = Div(q, a) },
                   else_branch = e () => (float16[2] r) { r = Identity(x) }>
        y = Add(a, b)
    }""")
    feeds = {"x": h([3, 100]), "c": np.array(True)}
    assert_agrees(tvm_ext.compile(model).run(feeds), [h([18, 20_000])])


def test_mixed_types_are_still_refused():
    g = Graph()
    g.Add(g.Neg(g.input(h([1]))), np.float32([1]), name="sum")
    with pytest.raises(tvm_ext.Error, match=r"'sum'.*float16 and float32"):
        g.compile()


@pytest.mark.parametrize(
    ("form", "dtype"),
    [("product", h), ("product", BFLOAT16), ("table", h), ("channel_lanes", h), ("chain", h)],
)
def test_weights_stay_narrow_in_memory(form, dtype):
    g, force = Graph(), {"conv": form} if form == "channel_lanes" else {}
    if form == "product":
        g.Gemm(g.input(g.normal(9, 128, dtype=dtype)), g.normal(96, 128, dtype=dtype), transB=1)
    elif form == "table":
        g.Neg(g.Gather(g.normal(200, 64, dtype=dtype), g.input(np.int64([3, 199]))))
    else:
        x = g.input(g.normal(1, 96, 6, 6, dtype=dtype))
        for _ in range(1 if force else 3):
            x = g.Relu(g.Conv(x, g.normal(96, 96, 1, 1, dtype=dtype) / h(8)))
    (program,) = g.verify(force=force)._contents.programs
    held = {program.weights.entries[n].dtype for n in program.weights.arguments}
    assert held == {np.dtype(dtype).name}


def test_a_gpu_multiplies_in_float16_around_a_wide_normalisation():
    g = Graph(13)
    x = g.input(g.normal(64, 64, dtype=h))
    for _ in range(2):
        y = g.MatMul(spelled_norm(g, x), g.normal(64, 64, dtype=h))
        x = g.Add(g.Add(y, g.normal(64, dtype=h)), x)
    products = [x for x in g.kernels(target=HOPPER) if "matmul" in x.fused]
    assert [(x.implementation, x.fused) for x in products] == [
        ("tensor_cores", ["matmul", "add", "add"])
    ] * 2


@pytest.mark.parametrize("norm", ["spelled out", "LayerNormalization", "RMSNormalization"])
def test_a_gpu_keeps_a_running_sum_that_outgrows_float16(norm):
    skip_unless_usable("cuda")
    g = Graph(13 if norm == "spelled out" else 23)

    def normalised(x):
        return getattr(g, norm)(x, h([1] * 32)) if " " not in norm else spelled_norm(g, x, False)

    x = g.input(g.normal(16, 32, dtype=h))
    for _ in range(2):
        hidden = g.Relu(g.MatMul(normalised(x), g.normal(32, 32, dtype=h) * h(30)))
        x = g.Add(x, g.MatMul(hidden, g.normal(32, 32, dtype=h) * h(100)))
    normalised(x)
    assert_agrees(tvm_ext.compile(g.model(), "cuda").run(g.feeds), g.expected())


@pytest.mark.parametrize("wrong", [np.nan, 3])
def test_check_fails_what_is_far_from_onnx_runtime(monkeypatch, wrong):
    """Even if the other reference makes the same mistake."""
    g = Graph()
    g.Add(g.input(g.normal(9, dtype=h)), g.input(g.normal(9, dtype=h)))
    offset = h([wrong] + [0] * 8)

    def mistaken(node):
        return relax.op.add(relax.op.add(*node.inputs), relax.const(np.float32(offset)))

    entry = dataclasses.replace(registry.find("", "Add"), convert=mistaken)
    monkeypatch.setitem(registry._OPERATORS, ("", "Add"), entry)
    monkeypatch.setitem(
        checking.REFERENCES, "float64", lambda _: lambda x: [x["x0"] + x["x1"] + offset]
    )
    report = tvm_ext.check(g.model(), locate=False)
    assert not report and "float64 reference agrees with us" in report.notes[-1]
