"""Puts tvm-ext among your own passes, for a channels-last model written in Relax."""

import numpy as np
import tvm
from tvm import relax

import tvm_ext


def upsampler() -> tvm.IRModule:
    """Doubles an image's height and width."""
    x = relax.Var("x", relax.TensorType([1, 16, 16, 8], "float32"))
    w = relax.Var("w", relax.TensorType([2, 2, 8, 4], "float32"))
    bb = relax.BlockBuilder()
    with bb.function("main", [x, w]):
        y = relax.op.nn.conv2d_transpose(x, w, strides=2, data_layout="NHWC", kernel_layout="HWIO")
        bb.emit_func_output(relax.op.nn.relu(y))
    return bb.get()


@tvm.transform.module_pass(opt_level=0)
def list_kernels(mod: tvm.IRModule, context: tvm.transform.PassContext) -> tvm.IRModule:
    print("functions:", ", ".join(name.name_hint for name in mod.get_global_vars()))
    return mod


def main() -> None:
    random, target = np.random.default_rng(0), tvm_ext.target("cpu")
    x, w = (random.standard_normal(x, np.float32) for x in [(1, 16, 16, 8), (2, 2, 8, 4)])
    passes = tvm.transform.Sequential(
        [
            # Passes on operators come first. With constant weights, tvm-ext packs them once.
            relax.transform.BindParams("main", {"w": w}),
            relax.transform.EliminateCommonSubexpr(),
            tvm_ext.pipeline(target),
            # From here on, every operator is a scheduled kernel.
            list_kernels,
        ]
    )
    machine = relax.VirtualMachine(tvm.compile(passes(upsampler()), target), tvm.cpu())
    y = machine["main"](tvm.runtime.tensor(x)).numpy()

    expected = np.einsum("nhwi,pqio->nhpwqo", x, w).reshape(1, 32, 32, 4).clip(min=0)
    np.testing.assert_allclose(y, expected, atol=1e-5)
    print("the result agrees with NumPy's")


if __name__ == "__main__":
    main()
