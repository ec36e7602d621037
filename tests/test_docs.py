"""The manual points at things that exist, and its code runs."""

import os
import re
import runpy
import sys
import textwrap
from pathlib import Path

import huggingface_hub
import pytest
from processes import BLOCK, ROOT, execute

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def prose(page):
    return BLOCK.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_paths_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    for path in re.findall(r"`((?:\w+/)+(?:\w+\.py)?)`", prose(page)):
        if not any((base / path).exists() for base in (ROOT, ROOT / "tvm_ext")):
            broken.append(path)
    assert broken == []


def test_the_table_of_operators_is_the_registrys():
    written = runpy.run_path(str(ROOT / "docs/operator_table.py"))
    assert written["PAGE"].read_text() == written["page"](), "run docs/operator_table.py"


@pytest.mark.parametrize(
    ("page", "source"), [("writing-a-kernel", "own_kernel"), ("adding-an-operator", "own_operator")]
)
def test_excerpts_are_the_examples(page, source):
    example = (ROOT / f"examples/{source}.py").read_text()
    blocks = BLOCK.findall((ROOT / f"docs/{page}.md").read_text())
    excerpts = [code for language, code in blocks if language == "python"]
    assert excerpts
    for code in excerpts:
        assert code in example or textwrap.indent(code, "    ") in example


@pytest.mark.timeout(900)
def test_the_tutorial_runs_from_top_to_bottom(tmp_path):
    try:
        huggingface_hub.hf_hub_download(*VOICE)
    except OSError as error:
        pytest.skip(f"the voice cannot be downloaded: {error}")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    options = {"cwd": tmp_path, "env": os.environ | {"PATH": path}, "timeout": 600}
    runners = {"python": [sys.executable, "-c"], "sh": ["sh", "-ec"]}
    blocks = BLOCK.findall((ROOT / "docs/tutorial.md").read_text())
    printed = [execute(*runners[language], code, **options).stdout for language, code in blocks]
    assert "".join(printed).count("PASSED") == 2 and printed[-1].endswith(" ms\n")
    assert (tmp_path / "decoder.svg").exists()
