"""The manual: its first pages run, and what any page points to exists.

running.md downloads SmolLM2-135M-Instruct. tests/install runs the README.
"""

import functools
import os
import re

import manual
import pytest
import torch
from manual import ROOT

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
FOLDERS = (
    ".ci benchmarks cmake definitions devices docs engines examples include python rules scripts "
    "src tests"
)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def test_running_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    transcript, _ = manual.run(DOCS / "running.md")
    assert "Paris" in transcript


def test_writing_passes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _, names = manual.run(DOCS / "writing-passes.md")
    torch.testing.assert_close(names["fast"](*names["inputs"]), names["model"](*names["inputs"]))


def test_finding_the_next_fusion(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _, names = manual.run(DOCS / "suggestions.md")
    assert sum(map(bool, manual.blocks(DOCS / "suggestions.md")[0].code.splitlines())) <= 10
    plain = type(names["model"])(names["config"]).eval()
    plain.load_state_dict(names["model"].state_dict())
    torch.testing.assert_close(names["logits"], plain(names["ids"]).logits, atol=1e-4, rtol=1e-4)


def test_definitions(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    manual.run(DOCS / "definitions.md")
    assert "@triton.jit" in (tmp_path / "softcap.py").read_text()


def test_contributing(monkeypatch):
    monkeypatch.chdir(ROOT)
    assert manual.blocks(DOCS / "contributing.md")
    manual.run(DOCS / "contributing.md")


@pytest.mark.parametrize(
    "text",
    [
        "```sh\nfalse\ntrue\n```\n",
        "```sh\nmake no-such-target\n```\n",
        "```sh\necho one\n```\n\n```text\ntwo\n```\n",
        "```python\nprint('one\\ntwo')\n```\n\n```text\nt...\none\n```\n",
    ],
)
def test_a_page_that_is_wrong_fails(text, tmp_path):
    (page := tmp_path / "page.md").write_text(text)
    with pytest.raises(AssertionError):
        manual.run(page)


@functools.cache
def prose(page):
    return manual.BLOCK.sub("", page.read_text("utf-8"))


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def links(page):
    """Each relative link, as its file and its anchor."""
    for link in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page))):
        if "://" not in link:
            name, _, anchor = link.partition("#")
            yield (page.parent / name).resolve() if name else page, anchor


@each_page
def test_links_lead_somewhere(page):
    broken = [
        f"{os.path.relpath(target, ROOT)}#{anchor}"
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert not broken


def exists(path):
    """Takes `*` and `{a,b}`. A word in capitals, such as NAME, ends what can be checked."""
    if braces := re.search(r"\{(.*?)\}", path):
        return all(exists(path.replace(braces[0], each, 1)) for each in braces[1].split(","))
    known = re.sub(r"/[^/]*(?<![A-Za-z])(?!README)[A-Z]{3,}(?![A-Za-z]).*", "", path)
    return any(ROOT.glob(known.rstrip("/")))


@each_page
def test_paths_exist(page):
    folder = "|".join(map(re.escape, FOLDERS.split()))
    code = " ".join(re.findall(r"`([^`]*)`", prose(page)))
    paths = re.findall(rf"(?<![\w./-])(?:{folder})/[\w./*{{}},\[\]-]*", code)
    assert not [path for path in paths if not exists(path.rstrip(",."))]


def test_the_index_lists_every_page():
    listed = {target for target, _ in links(DOCS / "README.md")}
    assert set(DOCS.glob("*.md")) - listed == {DOCS / "README.md"}
