"""Our converters for the operators around ours, on seeded cases, against ONNX Runtime."""

import cases
import numpy as np
import pytest
from graphs import Graph, assert_agrees
from onnx import TensorProto

import tvm_ext
from tvm_ext.verify.reference.ort import onnx_runtime

i64, f32 = np.int64, np.float32


def image(seed):
    case = cases.Case(seed)
    case.symbolic = seed % 2
    shape = [2, 3, *case.between(5, 14, 2)]
    return case, case.input(case.normal(*shape), case.declared(shape, ["n", "", "h", "w"]))


def verify(g, *outputs):
    model = tvm_ext.compile(g.model(*outputs))
    expected = onnx_runtime(g.model(*outputs).SerializeToString(), 1)(g.feeds)
    assert_agrees(model.run(g.feeds), expected)
    return model


def size(g, x, axis):
    return g.Gather(g.Shape(x), i64([axis]))


@cases.seeds(12)
def test_slice(seed):
    g, x = image(seed)

    def bound():
        fixed = i64([g.pick([g.between(-16, 16), g.between(-3, 3), 2**63 - 1, -(2**63)])])
        derived = g.Div(g.Sub(size(g, x, 3), i64([g.between(0, 20)])), i64([g.pick([1, 2, -3])]))
        return g.pick([fixed, fixed, derived])

    starts = g.Concat(bound(), bound(), axis=0)
    # ONNX Runtime reads the largest end as "to the start" when the step is negative.
    steps = i64([g.pick([1, 2]), g.pick([-1, -3])])
    g.Slice(x, starts, g.Concat(bound(), i64([g.between(-16, 4)]), axis=0), i64([2, -1]), steps)
    verify(g)


@cases.seeds(8)
def test_pad(seed):
    g, x = image(seed)
    mode = ["constant", "reflect", "edge", "wrap"][seed // 2 % 4]
    derived = g.Mod(size(g, x, 2), i64([3]))
    pads = g.Concat(i64([0, 0, *g.between(-1, 2, 2), 0, 0, g.between(-1, 2)]), derived, axis=0)
    g.Pad(x, pads, f32(7), mode=mode)
    verify(g)


@cases.seeds(16)
def test_resize(seed):
    g, x = image(seed)
    mode = g.pick(["nearest", "nearest", "linear", "linear", "cubic"])
    attributes = {
        "mode": mode,
        "coordinate_transformation_mode": g.pick(
            ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
        ),
        "nearest_mode": g.pick(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]),
        "exclude_outside": int(mode == "cubic" and g.chance(0.5)),
    }
    if g.chance(0.5):
        g.Resize(x, "", f32([1, 1, g.pick([0.5, 2, 1.5]), g.pick([0.75, 3, 1.3])]), **attributes)
    else:
        derived = g.Add(size(g, x, 2), i64([g.between(-4, 9)]))
        sizes = g.Concat(g.Shape(x, end=2), derived, i64([g.between(1, 30)]), axis=0)
        g.Resize(x, "", "", sizes, **attributes)
    verify(g)


def test_a_comparison_of_sizes_is_made_at_run_time():
    g = Graph()
    x = g.input(g.normal(4, 4), ["h", "w"])
    square = g.Equal(size(g, x, 0), size(g, x, 1))
    g.Mul(x, g.Cast(g.Where(square, i64([2]), size(g, x, 1)), to=TensorProto.FLOAT))
    model = verify(g)
    assert model.run({x: np.ones((1, 3), f32)})[0].tolist() == [[3, 3, 3]]


def test_sizes_that_pass_through_floats_are_compiled_once():
    g = Graph()
    x = g.input(g.normal(9), ["length"])
    root = g.Cast(g.Sqrt(g.Cast(g.Shape(x), to=TensorProto.FLOAT)), to=TensorProto.INT64)
    g.Reshape(x, g.Concat(root, root, axis=0))
    assert verify(g).run({x: g.normal(25)})[0].shape == (5, 5)


@pytest.mark.parametrize("op_type", ["Add", "Concat", "Reshape"])
def test_sizes_that_do_not_fit_together_are_an_error(op_type, tmp_path):
    g = Graph()
    x = g.input(g.normal(1, 1, 8), [1, 1, "length"])
    y = g.ConvTranspose(g.MaxPool(x, kernel_shape=[2], strides=[2]), g.normal(1, 1, 2), strides=[2])
    inputs = (x, g.Shape(y)) if op_type == "Reshape" else (x, y)
    getattr(g, op_type)(*inputs, name="join", axis=1 if op_type == "Concat" else None)
    model = verify(g)
    model.save(tmp_path / "m.tvmx")
    with pytest.raises(tvm_ext.Error, match=r"cannot run on .*\[1, 1, 9\]: node 'join'"):
        model.run({x: g.normal(1, 1, 9)})
    with pytest.raises(tvm_ext.Error, match=r"cannot run on .*\[1, 1, 9\]: node 'join'"):
        tvm_ext.load(tmp_path / "m.tvmx").run({x: g.normal(1, 1, 9)})


@pytest.mark.parametrize("known", [True, False])
def test_if(known):
    g, branches = Graph(), {}
    x = g.input(g.normal(1, 2, 5))
    for name in ("then_branch", "else_branch"):
        inner = Graph()
        inner.ConvTranspose(x, g.Identity(g.normal(2, 2, 3)), auto_pad="SAME_UPPER", name=name)
        branches[name] = inner.model().graph
    test = g.Equal(size(g, x, 1), i64([3])) if known else g.input([False])
    g.If(test, **branches)
    g.verify()


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda g, x: g.Reshape(x, i64([5, -1])), "cannot take the shape"),
        (lambda g, x: g.Add(x, g.ConstantOfShape(i64([2**40, 1, 1, 1]))), "over the memory limit"),
        (lambda g, x: g.Pad(g.normal(1), i64([0, 2**40])), "over the memory limit"),
    ],
)
def test_what_would_come_out_wrong_is_refused(build, cause):
    g = Graph()
    build(g, g.input(g.normal(1, 1, 4, 4)))
    with pytest.raises(tvm_ext.Error, match=cause):
        tvm_ext.compile(g.model())


@pytest.mark.usefixtures("each_target")
def test_a_transpose_of_sizes_that_are_formulas():
    g = Graph()
    x = g.input(g.normal(2, 3, 8, 16), ["prompts", "points", 8, 16])
    tokens = g.Concat(
        g.Tile(g.normal(1, 5, 8, 16), g.Concat(size(g, x, 0), i64([1, 1, 1]), axis=0)), x, axis=1
    )
    g.Transpose(g.Relu(tokens), perm=[0, 2, 1, 3])
    verify(g)


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
def test_a_long_last_axis_is_padded_and_cropped(mode, each_target):
    g, x = Graph(), np.arange(2 * 9001, dtype=np.float32).reshape(2, 9001)
    data, fill = g.input(x, ["rows", "time"]), np.float32(7)
    outputs = [g.Pad(data, [0, a, 0, b], fill, mode=mode) for a, b in ((5, 4200), (-3, 2), (9, -8))]
    extra = {"constant_values": fill} if mode == "constant" else {}
    expected = [
        np.pad(kept, [(0, 0), pads], mode, **extra)
        for kept, pads in ((x, (5, 4200)), (x[:, 3:], (0, 2)), (x[:, :-8], (9, 0)))
    ]
    assert_agrees(g.run(*outputs), expected, rtol=0)
