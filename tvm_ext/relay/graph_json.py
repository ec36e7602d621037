"""Describes a lowered module in the JSON of Relay's graph executor."""

import json
from typing import Any

import tvm
from tvm import relax

from tvm_ext.ir.tensors import Expr, dims_of, dtype_of, has_shape, op_name
from tvm_ext.passes.graph import inputs_of


class _Graph:
    def __init__(self) -> None:
        self.nodes: list[dict[str, Any]] = []
        self.types: list[Any] = []  # of each node's each output
        self.starts = [0]
        self._places: dict[Expr, list[list[int]]] = {}
        self._constants = 0

    def add(self, tensor: Expr, node: dict[str, Any]) -> None:
        types = list(tensor.ty.fields) if isinstance(tensor.ty, relax.TupleType) else [tensor.ty]
        self._places[tensor] = [[len(self.nodes), n, 0] for n in range(len(types))]
        if node["op"] != "null":
            counts = {"num_inputs": str(len(node["inputs"])), "num_outputs": str(len(types))}
            node["attrs"] = {"func_name": node["name"], "flatten_data": "0", **counts}
        self.nodes.append(node)
        self.types += types
        self.starts.append(len(self.types))

    def places(self, value: Expr) -> list[list[int]]:
        if isinstance(value, relax.TupleGetItem):
            return self.places(value.tuple_value)[value.index : value.index + 1]
        for leaf in inputs_of(value):
            if isinstance(leaf, tvm.ir.GenericConst) and leaf not in self._places:
                self.add(leaf, {"op": "null", "name": f"p{self._constants}", "inputs": []})
                self._constants += 1
        return [place for leaf in inputs_of(value) for place in self._places.get(leaf, [])]

    def bind(self, var: relax.Var, value: Expr) -> None:
        if not isinstance(value, tvm.ir.Call | relax.If):
            self._places[var] = self.places(value)
        elif isinstance(var.ty, relax.TensorType | relax.TupleType):
            name = op_name(value) or "if"
            name = str(value.args[0].name_hint) if name == "call_tir" else name
            self.add(var, {"op": "tvm_op", "name": name, "inputs": self.places(value)})


def describe(lowered: tvm.IRModule) -> str:
    """A node for each input, constant and kernel call. A symbolic size is -1."""
    main, graph = lowered["main"], _Graph()
    for param in main.params:
        graph.add(param, {"op": "null", "name": str(param.name), "inputs": []})
    for binding in (binding for block in main.body.blocks for binding in block.bindings):
        graph.bind(binding.var, binding.value)
    heads = graph.places(main.body.body)
    tensors = [relax.Var("entry", ty) for ty in graph.types]
    shapes = [dims_of(x) if has_shape(x) else [-1] * x.ty.ndim for x in tensors]
    scopes = [str(x.vdevice.memory_scope) if x.vdevice else "" for x in graph.types]
    return json.dumps(
        {
            "nodes": graph.nodes,
            "arg_nodes": [n for n, node in enumerate(graph.nodes) if node["op"] == "null"],
            "heads": heads,
            "attrs": {
                "dltype": ["list_str", [dtype_of(x) for x in tensors]],
                "shape": [
                    "list_shape",
                    [[n if isinstance(n, int) else -1 for n in x] for x in shapes],
                ],
                "storage_id": ["list_int", list(range(len(tensors)))],
                "storage_scope": ["list_str", ["" if x == "global" else x for x in scopes]],
            },
            "node_row_ptr": graph.starts,
        }
    )
