"""Writes the modules of `runtime_rules` as a C++ header. `native/python.h` has the builtins.

It takes constants, typed functions and classes of typed fields, each after what it uses. Values
are integers of 64 bits, floats, text, lists and such classes. C++ copies where Python shares, so
a variable may change only if it is annotated, and a parameter never. Whatever else a rule uses is
refused here or by the C++ compiler, with its file and line.
"""

import ast
import builtins
import inspect
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from types import ModuleType

from tvm_ext.errors import InternalError

_TYPES = {"int": "Int", "float": "double", "str": "Str", "None": "void"}
_NUMBERS = ("Int", "double", "bool")
_LISTS = ("list", "Sequence", "Collection")
_OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "({} + {})",
    ast.Sub: "({} - {})",
    ast.Mult: "({} * {})",
    ast.FloorDiv: "py::floor_divide({}, {})",
    ast.Eq: "({} == {})",
    ast.NotEq: "({} != {})",
    ast.Lt: "({} < {})",
    ast.LtE: "({} <= {})",
    ast.Gt: "({} > {})",
    ast.GtE: "({} >= {})",
    ast.In: "py::is_in({}, {})",
    ast.NotIn: "!py::is_in({}, {})",
}


def header(modules: Iterable[ModuleType]) -> str:
    lines, classes = ["#pragma once", "namespace tvmx {"], set[str]()
    for module in modules:
        body = ast.parse(Path(inspect.getfile(module)).read_text("utf-8")).body
        classes.update(x.name for x in body if isinstance(x, ast.ClassDef))
        lines += _Module(f"{module.__name__.replace('.', '/')}.py", classes).block(body, set())
    return "\n".join([*lines, "}", ""])


class _Module:
    def __init__(self, file: str, classes: set[str]) -> None:
        self._file, self._classes = file, classes

    def block(self, body: Sequence[ast.stmt], outer: Iterable[str]) -> Iterator[str]:
        """`outer` are the variables that exist already."""
        variables = set(outer)
        for statement in body:
            yield f'#line {statement.lineno} "{self._file}"'
            yield from self._statement(statement, variables)

    def _statement(self, node: ast.stmt, variables: set[str]) -> Iterable[str]:
        match node:
            case ast.ImportFrom() | ast.Expr(ast.Constant()):
                return []
            case ast.ClassDef():
                return self._class(node)
            case ast.FunctionDef():
                return self._function(node)
            case ast.Assign([ast.Name(name)], ast.Subscript(ast.Name(x))) if x in _LISTS:
                return [f"using {name} = {self._type(node.value)};"]
            case ast.Assign([ast.Name(name)], value) if name not in variables:
                variables.add(name)
                return [f"const auto {name} = {self._value(value)};"]
            case ast.Assign([target], value):
                return [f"{self._value(target)} = {self._value(value)};"]
            case ast.AugAssign(target, operator, value):
                changed = self._operation(operator, target, value)
                return [f"{self._value(target)} = {changed};"]
            case ast.AnnAssign(ast.Name(name), annotation, value):
                variables.add(name)
                return [f"{self._type(annotation)} {name} = {self._value(value or ast.List([]))};"]
            case ast.For(target, items, body, []):
                names = {x.id for x in ast.walk(target) if isinstance(x, ast.Name)}
                start = (
                    f"for (const auto& item_ : {self._value(items)}) {{ {self._unpacked(target)}"
                )
                return [start, *self.block(body, variables | names), "}"]
            case ast.While(test, body, []):
                return [f"while ({self._test(test)}) {{", *self.block(body, variables), "}"]
            case ast.If(test, body, otherwise):
                first, second = self.block(body, variables), self.block(otherwise, variables)
                return [f"if ({self._test(test)}) {{", *first, "} else {", *second, "}"]
            case ast.Return(ast.expr() as value):
                return [f"return {self._value(value)};"]
            case ast.Raise(ast.Call() as error):
                return [f"throw {self._value(error)};"]
            case ast.Expr(value):
                return [f"{self._value(value)};"]
        raise self._refusal(node)

    def _class(self, node: ast.ClassDef) -> Iterator[str]:
        """Only a plain `@dataclass` may change its fields."""
        may_change = "dataclass" in map(ast.unparse, node.decorator_list)
        yield f"struct {node.name} {{"
        for member in node.body:
            if isinstance(member, ast.FunctionDef):
                yield from self._function(member, "" if may_change else " const")
            else:
                yield from self.block([member], ())
        yield "};"

    def _function(self, node: ast.FunctionDef, qualifier: str = "") -> Iterator[str]:
        given = [x for x in node.args.args if x.arg != "self"]
        types = [self._type(x.annotation) for x in given]
        passed = (f"const {x}" if x in _NUMBERS else f"const {x}&" for x in types)
        parameters = ", ".join(f"{kind} {x.arg}" for kind, x in zip(passed, given))
        yield f"inline {self._type(node.returns)} {node.name}({parameters}){qualifier} {{"
        yield from self.block(node.body, (x.arg for x in given))
        yield "}"

    def _unpacked(self, target: ast.expr) -> str:
        """Names `item_` or its parts. A lambda could not capture C++17's structured bindings."""
        if not isinstance(target, ast.Tuple):
            return f"const auto& {self._value(target)} = item_;"
        names = enumerate(map(self._value, target.elts))
        return " ".join(f"const auto& {name} = std::get<{n}>(item_);" for n, name in names)

    def _type(self, node: ast.expr | None) -> str:
        match node:
            case ast.Name(name):
                return _TYPES.get(name, name)
            case ast.Constant(None):
                return _TYPES["None"]
            case ast.Subscript(ast.Name(name), element) if name in _LISTS:
                return f"List<{self._type(element)}>"
            case ast.Subscript(ast.Name("Callable"), ast.Tuple([ast.List(taken), result])):
                parameters = ", ".join(f"const {self._type(x)}&" for x in taken)
                return f"std::function<{self._type(result)}({parameters})>"
        raise self._refusal(node or ast.Name("a missing annotation"))

    def _test(self, node: ast.expr) -> str:
        if not isinstance(node, ast.BoolOp):
            return f"py::bool_({self._value(node)})"
        operator = " && " if isinstance(node.op, ast.And) else " || "
        return f"({operator.join(map(self._test, node.values))})"

    def _value(self, node: ast.expr) -> str:
        match node:
            case ast.Constant(bool() as value):
                return str(value).lower()
            case ast.Constant(int() as value):
                return f"Int{{{value}}}"
            case ast.Constant(str() as value):
                return f"Str({json.dumps(value)})"
            case ast.Name(name):
                return "(*this)" if name == "self" else name
            case ast.Attribute(owner, name):
                return f"{self._value(owner)}.{name}"
            case ast.List(items) | ast.Tuple([] as items):
                return f"py::list_of({self._values(items)})" if items else "{}"
            case ast.JoinedStr(parts):
                return f"py::str_({self._values(parts)})"
            case ast.FormattedValue(value, conversion, None):
                return f"py::repr_({self._value(value)})" if conversion > 0 else self._value(value)
            case ast.UnaryOp(ast.Not(), operand):
                return f"!{self._test(operand)}"
            case ast.UnaryOp(ast.USub(), operand):
                return f"(-{self._value(operand)})"
            case ast.BinOp(left, operator, right):
                return self._operation(operator, left, right)
            case ast.Compare(left, [comparison], [right]):
                return self._operation(comparison, left, right)
            case ast.BoolOp(_, operands) if all(isinstance(x, ast.Compare) for x in operands):
                return self._test(node)  # Python would give any other operand itself
            case ast.IfExp(test, value, otherwise):
                return f"({self._test(test)} ? {self._value(value)} : {self._value(otherwise)})"
            case ast.Subscript(items, ast.Slice(start, stop, None)):
                ends = start or ast.Constant(0), stop or ast.Constant(2**63 - 1)
                return f"py::slice({self._values([items, *ends])})"
            case ast.Subscript(items, index):
                return f"py::at({self._values([items, index])})"
            case ast.ListComp(element, [loop]):
                return self._comprehension(element, loop)
            case ast.Call(function, arguments, []):
                return self._call(function, arguments)
        raise self._refusal(node)

    def _values(self, nodes: Sequence[ast.expr]) -> str:
        return ", ".join(map(self._value, nodes))

    def _operation(self, operator: ast.AST, left: ast.expr, right: ast.expr) -> str:
        if type(operator) not in _OPERATORS:
            raise self._refusal(right)
        return _OPERATORS[type(operator)].format(self._value(left), self._value(right))

    def _comprehension(self, element: ast.expr, loop: ast.comprehension) -> str:
        start = f"[&](const auto& item_) {{ {self._unpacked(loop.target)} return"
        tests = " && ".join(["true", *map(self._test, loop.ifs)])
        functions = f"{start} {tests}; }}, {start} {self._value(element)}; }}"
        return f"py::collect({self._value(loop.iter)}, {functions})"

    def _call(self, function: ast.expr, arguments: Sequence[ast.expr]) -> str:
        match function:
            case ast.Name(name) if name in self._classes:
                return f"{name}{{{self._values(arguments)}}}"
            case ast.Name(name) if name.islower() and hasattr(builtins, name):
                return f"py::{name}_({self._values(arguments)})"
            case ast.Attribute(owner, name) if hasattr(str, name) or hasattr(list, name):
                return f"py::{name}({self._values([owner, *arguments])})"
        return f"{self._value(function)}({self._values(arguments)})"

    def _refusal(self, node: ast.AST) -> InternalError:
        place = f"{self._file}:{getattr(node, 'lineno', '')}"
        return InternalError(f"{place}: the C library cannot be given `{ast.unparse(node)}`")
