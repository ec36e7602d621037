"""The manual points at things that exist, and its code runs."""

import json
import os
import re
import runpy
import sys
import textwrap
from pathlib import Path

import huggingface_hub
import numpy as np
import onnx
import pytest
from graphs import Graph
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


def test_the_page_on_decoding_gives_onnx_runtimes_tokens(tmp_path):
    g = Graph()
    ids, places = (g.input(np.int64([[0]]), [1, "new"], x) for x in ("input_ids", "position_ids"))
    g.input(np.int64([[1]]), [1, "all"], "attention_mask")
    past = g.input(g.normal(1, 0, 8), [1, "old", 8], "past_key_values.0")
    g.Concat(
        past, g.Add(g.Gather(g.normal(4000, 8), ids), g.Gather(g.normal(30, 8), places)), axis=1
    )
    g.nodes[-1].output[0] = "present.0"
    logits = g.MatMul(g.ReduceMean("present.0", [1]), g.normal(8, 4000))
    onnx.save(g.model(logits, "present.0"), tmp_path / "model.onnx")
    ((_, code), *_) = BLOCK.findall((ROOT / "docs/decoding.md").read_text())
    tokens = json.loads(execute(sys.executable, "-c", code, cwd=tmp_path).stdout)
    g.feeds |= {ids: np.int64([tokens[:-1]]), places: np.arange(19)[None]}
    assert len(tokens) == 20 and g.peer(logits)[0].argmax() == tokens[-1]
