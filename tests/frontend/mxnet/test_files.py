"""Both files in every spelling, and what is refused."""

import json
import re
import shutil
import struct

import onnx
import pytest
from fixtures.mxnet.recorded import FOLDER, LAYERS, contents
from hypothesis import given, settings
from hypothesis import strategies as st

import tvm_ext
from tvm_ext import Error, load_ndarray_file
from tvm_ext.frontend.mxnet import checkpoint
from tvm_ext.frontend.mxnet.convert import Conversion
from tvm_ext.frontend.onnx.onnx_file import signature

DTYPES = "float16", "float32", "float64", "uint8", "int8", "int32", "int64"
VALUES = [[0, 21, 42], [63, 84, 105]]
SYMBOL, PARAMS = contents("fcn")


def stored(name):
    return (FOLDER / f"arrays-{name}.nd").read_bytes()


def convert(symbol=SYMBOL, params=PARAMS, shapes=None, dtypes=None):
    return Conversion(checkpoint.parse(symbol, params), shapes or {}, dtypes or {}).model()


def edited(name, **changes):
    """The FCN with one node changed. A change that is not of a node's field is an attribute's."""
    document = json.loads(SYMBOL)
    (node,) = (x for x in document["nodes"] if x["name"] == name)
    for key, value in changes.items():
        (node if key in ("op", "inputs", "attrs") else node["attrs"])[key] = value
    return json.dumps(document)


def test_lists_and_dicts_keep_their_types():
    named, listed = load_ndarray_file(stored("dict")), load_ndarray_file(bytearray(stored("list")))
    assert tuple(named) == DTYPES
    for arrays in (named.values(), listed):
        assert [(x.dtype.name, x.tolist()) for x in arrays] == [(x, VALUES) for x in DTYPES]
        assert all(x.flags.writeable for x in arrays)


def test_every_header_version():
    for version in ("v0", "v1"):
        assert [x.tolist() for x in load_ndarray_file(stored(version))] == [VALUES]
    scalar, empty = load_ndarray_file(stored("v3"))
    assert (scalar.shape, scalar, empty.shape) == ((), 7, (0, 3))


def test_every_truncation_is_refused():
    whole = stored("dict")
    for length in range(len(whole)):
        with pytest.raises(Error, match="cut short"):
            load_ndarray_file(whole[:length])


def patched(offset, code, *values):
    data = bytearray(stored("dict"))
    struct.pack_into(f"<{code}", data, offset, *values)
    return data


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (SYMBOL.encode(), "not an MXNet NDArray file"),
        ("net.params", "expected the bytes"),
        (patched(16, "Q", 2**60), "arrays, over the limit"),
        (patched(16, "Q", 6), "names for 6 arrays"),
        (patched(32, "i", 10**9), "array 1 of 7 claims 1,000,000,000 axes"),
        (patched(36, "2q", 2**20, 2**20), "needs 2,199,023,255,552 bytes"),
        (patched(36, "2q", -2, -3), "impossible shape"),
        (patched(36, "2q", 0, 2**62), "impossible shape"),
        (patched(60, "i", 12), "type code 12"),
        (stored("sparse"), "is sparse"),
        (stored("dict") + b"\0", "1 bytes follow"),
        (stored("dict").replace(b"int32", b"int64"), "two arrays are called 'int64'"),
        (stored("dict").replace(b"int32", b"int\xff2"), "name 6 of 7 is not UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_lying_arrays_are_refused(data, message):
    with pytest.raises(Error, match=message):
        load_ndarray_file(data)


@settings(max_examples=200)
@given(st.integers(0, len(stored("dict")) - 1), st.integers(0, 255))
def test_any_damaged_byte_gives_an_error_or_no_more_than_the_file_holds(offset, byte):
    data = patched(offset, "B", byte)
    try:
        loaded = load_ndarray_file(data)
    except Error:
        return
    assert sum(x.nbytes for x in loaded.values()) < len(data)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + SYMBOL,
        SYMBOL.replace("\n", "\r\n").encode("utf-8-sig"),
        SYMBOL.encode("utf-16"),
        SYMBOL.replace('"(3, 3)"', '" [3L,3L,] "').replace('"True"', '"1"'),
    ],
    ids=["marked-text", "windows", "utf-16", "attribute-spellings"],
)
def test_other_spellings_read_the_same(text):
    assert text != SYMBOL and convert(text) == convert()


def test_nodes_may_be_in_any_order():
    document = json.loads(SYMBOL)
    last = len(document["nodes"]) - 1
    for edge in [*document["heads"], *(x for node in document["nodes"] for x in node["inputs"])]:
        edge[0] = last - edge[0]
    document["nodes"].reverse()
    models = convert(json.dumps(document)), convert()
    first, second = ({node.name: node for node in model.graph.node} for model in models)
    assert first == second


@pytest.mark.parametrize(
    ("symbol", "message"),
    [
        (SYMBOL[:-20], "symbol_json: not valid JSON"),
        ("[" * 100_000, "nested too deeply"),
        ('{"node": []}', "no list called 'nodes'"),
        (
            edited("relu0", inputs=[[6, 0, 0]]),
            "the graph has a cycle: 'pool0' -> 'relu0' -> 'pool0'",
        ),
        (edited("relu0", inputs=[[999, 0]]), "node 'relu0': 'inputs' refers to node 999"),
        (edited("relu0", inputs=[[3, 1]]), "output 1 of 'conv0' is used"),
        (edited("relu0", inputs=[]), "'relu0' (Activation): its input 'data' is missing"),
        (edited("relu0", op="RNN"), "unsupported layers: RNN (node 'relu0')"),
        (edited("relu0", act_type="mish"), "act_type = 'mish' must be one of relu"),
        (edited("relu0", alpha="2"), "'relu0' (Activation): its attribute alpha = '2' is not"),
        (edited("conv0", kernel="__import__('os').abort()"), "must be a tuple"),
        (edited("conv0", kernel=[3, 3]), "must map names to strings"),
        (edited("conv0", stride="(0, 1)"), "a whole number from 1"),
        (edited("conv0", stride="(1,)"), "stride = [1] needs 2 values"),
        (edited("conv0", layout="NHWC"), "layout = 'NHWC' must be one of NCHW"),
        (edited("conv0", no_bias="True"), "1 more inputs than its attributes call for"),
        (edited("conv0", num_filter="5"), "is float32[6, 3, 3, 3], where float32[5, 3, 3, 3]"),
        (edited("conv0", num_group="2"), "3 input channels are not divisible by num_group 2"),
        (edited("conv0", dilate="(20, 1)"), "its kernel covers [41, 3]"),
        (edited("conv0", pad=f"({2**31 - 1}, 0)"), "sizes go from 1 to 2147483647"),
        (edited("drop0", attrs={"mode": "always"}), "mode = 'always'"),
        (edited("up1", adj="(2, 0)"), "adj [2, 0] must be under its stride"),
        (edited("up1", target_shape="(11, 10)"), "target_shape [11, 10] is larger"),
        (edited("crop0", offset="(12, 0)"), "8 elements from 12 on lie outside axis 2"),
        (SYMBOL.replace("up0_weight", "up2_weight"), "no array called 'up2_weight': did you"),
    ],
    ids=lambda value: value if len(value) < 100 else "",
)
def test_faulty_symbols_are_refused(symbol, message):
    with pytest.raises(Error, match=re.escape(message)):
        convert(symbol, shapes={"data": (1, 3, 8, 8)})


ODD_VALUES = "", "None", "0", "-1", "2", "7", "nan", "1e99", "True", "()", "(0,0)", "(-4,-1,-1)"
ODD_VALUES += "(3,3,3)", "(1,None)", str(2**31 - 1), f"({2**31 - 1},{2**31 - 1})"


@settings(max_examples=300)
@given(st.sampled_from(sorted(LAYERS)), st.sampled_from(ODD_VALUES), st.booleans(), st.data())
def test_any_odd_attribute_gives_an_error_or_valid_onnx(name, value, symbolic, data):
    symbol, params = contents(name)
    document, inputs = json.loads(symbol), LAYERS[name]["inputs"]
    places = [(x["attrs"], key) for x in document["nodes"] for key in x.get("attrs", ())]
    if places:
        attributes, key = data.draw(st.sampled_from(places))
        attributes[key] = value
    shapes = {k: [None if symbolic else n for n in x["shape"]] for k, x in inputs.items()}
    try:
        model = convert(json.dumps(document), params, shapes)
    except Error:
        return
    onnx.checker.check_model(model, full_check=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shapes": {"date": (1, 3, 8, 8)}}, "no input called 'date': did you mean 'data'"),
        ({"shapes": {"data": (3, 8, 8)}}, "must have 4 axes"),
        ({"shapes": {"data": (1, 3, -8, 8)}}, "must list positive whole numbers"),
        ({"dtypes": {"data": "float64"}}, "where float64"),
        ({"dtypes": {"data": "complex64"}}, "must be one of float32"),
        ({"params": stored("list")}, "param_bytes: it holds a list of arrays without names"),
    ],
)
def test_faulty_options_are_refused(options, message):
    with pytest.raises(Error, match=message):
        convert(**options)


def test_an_input_that_nothing_describes_needs_a_shape():
    symbol, params = contents("flatten")
    with pytest.raises(Error, match="--shape x="):
        convert(symbol, params)
    declared = json.loads(symbol)
    declared["nodes"][0]["attrs"] = {"__shape__": "(0, 3, 4)", "__dtype__": "3"}
    assert (
        str(*signature(convert(json.dumps(declared), params)).inputs) == "x: uint8[x_batch, 3, 4]"
    )


def test_the_other_file_is_found_or_named(tmp_path):
    symbol, early, late = (
        tmp_path / f"net-{x}" for x in ("symbol.json", "0001.params", "0002.params")
    )
    symbol.write_text(SYMBOL)
    with pytest.raises(Error, match=r"there is no net-NNNN\.params beside it"):
        tvm_ext.from_mxnet(symbol)
    early.write_bytes(PARAMS)
    shutil.copy(early, tmp_path / "net-large-0001.params")
    assert tvm_ext.from_mxnet(symbol) == convert()
    late.write_bytes(PARAMS[:-9])
    with pytest.raises(Error, match="2 files go with it"):
        tvm_ext.from_mxnet(symbol)
    assert tvm_ext.from_mxnet(early) == tvm_ext.from_mxnet(symbol, early) == convert()
    with pytest.raises(Error, match=r"net-0002\.params: the file is cut short"):
        tvm_ext.from_mxnet(late)
