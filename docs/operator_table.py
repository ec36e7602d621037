"""Writes operator-table.md from the registry."""

import textwrap
from collections import defaultdict
from pathlib import Path

import onnx

from tvm_ext.frontend.onnx import ports, registry, support

PAGE = Path(__file__).with_name("operator-table.md")
_HEAD = """# Table of operators

`python docs/operator_table.py` writes this page from the registry. [Operators](operators.md) has
the types, the special values, and the corners of the convolutions, the losses and Einsum.
"""


def _listed(names: list[str]) -> str:
    return textwrap.fill(", ".join(names) + ".", 100) + "\n"


def _limits(entry: registry.Operator) -> str:
    parts = [f"It is refused before operator set {entry.since}."] * (entry.since > 7)
    parts += [f"Its input {n} must be a constant." for n in entry.constants]
    parts += [f"The attribute `{name}` must have its default." for name in entry.ignored]
    if entry.outputs is not None:
        parts.append(f"Outputs after the first {entry.outputs} are refused.")
    return " ".join(filter(None, [*parts, entry.limits]))


def page() -> str:
    entries = [entry for entry in support.operators_known() if entry.domain != ports.DOMAIN]
    by_domain, by_limit = defaultdict(list), defaultdict(list)
    for entry in entries:
        by_domain[entry.domain].append(entry.name)
        by_limit[_limits(entry)].append(f"{entry.domain}.{entry.name}".lstrip("."))
    parts = [_HEAD]
    for domain, names in by_domain.items():
        parts += [
            f"## {f'The domain {domain}' if domain else 'The default domain'}\n",
            _listed(names),
        ]
    rows = [f"| {', '.join(names)} | {text} |\n" for text, names in by_limit.items() if text]
    parts.append("## Limits, and differences from ONNX Runtime\n")
    parts.append("| Operator | Note |\n|---|---|\n" + "".join(rows))
    standard = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    parts.append("## Refused\n")
    parts.append("Every other domain is refused, as are these operators of the default one:\n")
    return "\n".join([*parts, _listed(sorted(standard - set(by_domain[""])))])


if __name__ == "__main__":
    PAGE.write_text(page())
