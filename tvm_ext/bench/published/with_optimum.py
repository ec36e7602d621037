"""Exports a decoder. It runs from the folder that holds optimum, and so imports from there."""

import functools
import sys
from pathlib import Path

import onnx
import torch


def main(repository: str, task: str, folder: str) -> None:
    # This release of optimum was written for PyTorch's older exporter.
    torch.onnx.export = functools.partial(torch.onnx.export, dynamo=False)
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
    from optimum.exporters.onnx import main_export

    main_export(repository, folder, task=f"{task}-with-past", do_validation=False)
    for path in Path(folder).glob("model.onnx"):
        quantiser = MatMulNBitsQuantizer(onnx.load(path), block_size=32, is_symmetric=True)
        quantiser.process()
        onnx.save(quantiser.model.model, path.with_stem("model_4bit"))


if __name__ == "__main__":
    main(*sys.argv[1:])
