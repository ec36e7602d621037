"""A session's inputs, outputs and metadata, in the forms that ONNX Runtime gives them."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class Description:
    """`facts` are what `interface.facts` gives, perhaps from the cache."""

    def __init__(self, facts: dict[str, Any]) -> None:
        self.inputs, self.outputs, self.overridable = (
            [NodeArg(*x) for x in facts[part]] for part in ("inputs", "outputs", "overridable")
        )
        self.metadata = ModelMetadata(*facts["metadata"])
        self.is_merged: bool = facts["is_merged"]
        types = (x.type for x in (*self.inputs, *self.outputs))
        self.has_containers = any(x.startswith(("seq", "optional")) for x in types)
