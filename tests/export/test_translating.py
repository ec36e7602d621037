"""Translated rules give in C++ what they give in Python, and the rest is refused."""

import importlib.util
import random
import re
import textwrap

import pytest
from processes import ROOT, execute

from tvm_ext.errors import InternalError
from tvm_ext.export import translating
from tvm_ext.runtime_rules import limits

SAMPLE = """
    from dataclasses import dataclass
    from typing import NamedTuple

    class Pair(NamedTuple):
        first: int
        second: int

        def quotients(self) -> list[int]:
            return [self.first // x for x in [self.second, -self.second] if x]

    @dataclass
    class Counter:
        count: int = 0

        def add(self, more: int) -> None:
            self.count += more

    def outcome(a: int, b: int, text: str) -> str:
        words = text.split(",")
        numbers: list[int] = Pair(a, b).quotients() + range_of(a)[b:]
        counter: Counter = Counter()
        while counter.count < a or (counter.count < b and not words[0]):
            counter.add(2)
        for n, word in enumerate(words[a:b] + words[:a]):
            if word.isdecimal():
                numbers.append(int(word) * n)
            elif word in words[-1:]:
                numbers.append(words.index(word))
        numbers += [min(a, b), max([a, b, 0]), len(set(words)), counter.count]
        pairs = [f"{x!r}={y}" for x, y in zip(words, numbers)]
        return " ".join(pairs + [str(x) for x in numbers] + [text.replace(",,", "\\\\"), words[-1]])
"""
RANGE = """
    def range_of(count: int) -> list[int]:
        return list(range(count))
"""


def module_of(folder, source):
    (path := folder / "sample.py").write_text(textwrap.dedent(source))
    spec = importlib.util.spec_from_file_location("sample", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def printed(folder, module, calls, status=0):
    """The lines that a C++ program prints for the calls, or else its compiler's complaint."""
    lines = [f'#include "{x}"' for x in ("errors.h", "system.h", "rules.h")]
    lines += ["using namespace tvmx;", "int main() {", *(f"puts({x}.c_str());" for x in calls), "}"]
    (folder / "rules.h").write_text(translating.header([module]))
    (folder / "main.cc").write_text("\n".join(lines))
    flags = "-std=c++17", f"-I{ROOT}/tvm_ext/export/native"
    done = execute("c++", *flags, "main.cc", "-o", "main", cwd=folder, status=status)
    return done.stderr if status else execute(folder / "main").stdout.splitlines()


def test_random_calls_agree(tmp_path):
    module, draw = module_of(tmp_path, RANGE + SAMPLE), random.Random(0)
    cases = [
        (draw.randint(-7, 7), draw.randint(-7, 7), "".join(draw.choices("12a,,", k=n % 12)))
        for n in range(200)
    ]
    calls = [f'outcome({a}, {b}, "{text}")' for a, b, text in cases]
    assert printed(tmp_path, module, calls) == [module.outcome(*case) for case in cases]


def test_control_groups_are_read_where_they_are_mounted(tmp_path):
    (tmp_path / "odd place/pod").mkdir(parents=True)
    (tmp_path / "odd place/pod/cpu.max").write_text("250000 100000\n")
    (tmp_path / "odd place/memory.max").write_text("4096\n")
    (tmp_path / "cgroup").write_text("0::/pod/app\n")
    (tmp_path / "mountinfo").write_text(f"1 2 0:3 / {tmp_path}/odd\\040place rw - cgroup2 x rw\n")
    calls = [f'py::str_({x}("{tmp_path}").at(0))' for x in ("cpu_quotas", "memory_limits")]
    calls += ["py::str_(default_threads())", "py::str_(usable_memory())"]
    expected = [3, 4096, limits.default_threads(), limits.usable_memory()]
    assert printed(tmp_path, limits, calls) == [*map(str, expected)]


@pytest.mark.parametrize("value", ["a / b", "a % b", "a or b", "a < b < 3", "{a: b}", "f'{a:,}'"])
def test_what_would_mean_something_else_is_refused(tmp_path, value):
    module = module_of(tmp_path, f"def rule(a: int, b: int) -> int:\n    return {value}")
    with pytest.raises(InternalError, match=r"sample\.py:2: "):
        translating.header([module])


@pytest.mark.parametrize("shared", ["items", "other"])
def test_a_change_to_a_shared_list_does_not_compile(tmp_path, shared):
    source = f"def rule(items: list[int]) -> None:\n    other = items\n    {shared}.append(1)"
    assert re.search(r"sample\.py:3:.*error", printed(tmp_path, module_of(tmp_path, source), [], 1))
