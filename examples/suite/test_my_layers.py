"""A user's test suite. Run it on any mix of targets and devices:

pytest examples/suite --tvm-target cpu --tvm-device local-cpu -n 2
"""

import numpy as np
import onnx
import pytest

import tvm_ext


def upsampling(stride):
    return onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 17]>
        layer (float[n, 8, h, w] x, float[8, 4, 4, 4] weights) => (float[n, 4, ?, ?] y) {{
            y = ConvTranspose <strides = [{stride}, {stride}], pads = [1, 1, 1, 1]> (x, weights)
        }}
    """)


PRODUCT = onnx.parser.parse_model("""
    <ir_version: 8, opset_import: ["" : 17]>
    product (float[m, 3] a, float[n, 3] b) => (float[m, n] y) {
        y = Einsum <equation = "ik,jk->ij"> (a, b)
    }
""")


@pytest.mark.parametrize("stride", [1, 2])
def test_against_a_reference(tvm_check, stride):
    tvm_check(upsampling(stride), shapes={"x": (1, 8, 13, 7)})


def test_against_your_own_answer(tvm_check):
    a = np.arange(6, dtype=np.float32).reshape(2, 3)
    tvm_check(PRODUCT, {"a": a, "b": a}, [a @ a.T])


def test_the_device_refuses_a_wrong_shape(tvm_remote):
    model = tvm_remote.compile(PRODUCT)
    assert model.run({"a": np.ones((1, 3), "f"), "b": np.ones((2, 3), "f")})[0].tolist() == [[3, 3]]
    with pytest.raises(tvm_ext.Error, match="input 'b' has shape"):
        model.run({"a": np.ones((1, 3), "f"), "b": np.ones((2, 4), "f")})
