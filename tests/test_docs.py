"""The code in the docs runs, each page's after the README's, and their commands parse."""

import functools
import re
import shlex
from pathlib import Path

import pytest
import transformers

from tests.support import smolvlm
from tests.support.commands import SYNONYMS
from tvai_mca.cli.parser import parse
from tvai_mca.hf.models import families

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


@pytest.mark.xdist_group("smolvlm")  # which starts first, so no worker ends on a long test
def test_python(tmp_path, monkeypatch, capsys):
    pytest.importorskip("inflect")
    pytest.importorskip("skimage")
    smolvlm.require()
    smolvlm.see_each_picture_once(monkeypatch)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "synonyms.txt").write_text(SYNONYMS)
    auto = transformers.AutoModelForImageTextToText  # many CPUs take minutes over bfloat16
    monkeypatch.setattr(
        auto, "from_pretrained", functools.partial(auto.from_pretrained, dtype="float32")
    )
    names = {}
    for page in PAGES:
        for code in blocks(page, "python"):
            exec(compile(code, page.name, "exec"), names)
    assert families.FAMILIES.pop("my_vlm")
    assert "cat" in capsys.readouterr().out.lower()


def test_commands():
    lines = "".join(code for page in PAGES for code in blocks(page, "sh")).replace("\\\n", " ")
    commands = [
        shlex.split(line, comments=True) for line in re.findall(r"^tvai-mca (.*)", lines, re.M)
    ]
    assert {parse(words).module for words in commands} >= {"evaluate", "tune"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
