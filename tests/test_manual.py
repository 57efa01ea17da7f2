"""The manual's links, the files that it names, and its generated tables."""

import json
import re
from pathlib import Path

import pytest

from tests.helpers import ROOT
from tools.report import doc_tables

README = ROOT / "README.md"
PAGES = sorted(ROOT.glob("docs/**/*.md"))
FOLDERS = (".ci", ".github", "ci", "docs", "examples", "hip", "tests", "tools", "torch_ext")
FILES_OF_OTHER_PROJECTS = {
    "GCNHazardRecognizer.cpp",
    "OffloadBinary.h",
    "aiter/mla.py",
    "aiter/ops/mha.py",
    "cutlass/arch/barrier.h",
    "flash_attn/flash_attn_interface.py",
    "flashinfer/prefill.py",
    "csrc/py_itfs_ck/mha_batch_prefill_kernels.cu",
}


def each_of(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.M | re.S)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Each relative link, as its file and its anchor."""
    for link in re.findall(r"\]\((?!\w+:)([^)]+)\)", prose(page)):
        file, _, anchor = link.partition("#")
        yield (page.parent / file if file else page).resolve(), anchor


@each_of([README, ROOT / "CHANGELOG.md", *PAGES])
def test_links_lead_somewhere(page):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_lists_every_page():
    assert {page.resolve() for page in PAGES} - {file for file, _ in links(README)} == set()


@pytest.fixture(scope="module")
def sources():
    return [*ROOT.glob("*.py"), *(path for folder in FOLDERS for path in (ROOT / folder).rglob("*.*"))]


@each_of([README, *PAGES])
def test_named_files_exist(page, sources):
    """A path from the root must be exact. Any other source file's must be the end of one."""
    code = " ".join(
        re.findall(r"`([^`]+)`", prose(page)) + re.findall(r"```sh\n(.*?)```", page.read_text(), re.S)
    )
    missing = []
    for word in sorted(set(re.findall(r"[\w./*<>-]+", code)) - FILES_OF_OTHER_PROJECTS):
        if "<" in word:  # a placeholder
            continue
        if "/" in word and word.split("/")[0] in FOLDERS:
            found = any(ROOT.glob(word.rstrip("/")))
        elif word.startswith(("tools.", "tests.")):
            module = ROOT / word.replace(".", "/")
            found = module.is_dir() or module.with_suffix(".py").exists()
        elif Path(word).suffix in (".h", ".cpp", ".cu", ".py"):
            found = any(path.match(word) for path in sources)
        else:
            continue
        if not found:
            missing.append(word)
    assert missing == []


def test_the_generated_tables_are_current():
    assert list(doc_tables.outdated_pages()) == [], "run `python -m tools.report.doc_tables`"


def test_each_generated_table_stands_once():
    shown = [name for page in PAGES for name in doc_tables.MARKED.findall(page.read_text())]
    assert sorted(shown) == sorted(doc_tables.TABLES)


def test_a_new_count_changes_only_its_table():
    record = json.loads(doc_tables.RECORD.read_text())
    record["workloads"]["sm_80 chunk"]["useful %"] = 12.3
    page = "before\n<!-- generated: useful-work -->\n| stale |\n<!-- end generated -->\nafter\n"
    text = doc_tables.with_current_tables(page, record)
    assert re.fullmatch(r"before\n<!--.*\| 12\.3% .*-->\nafter\n", text, re.S)
    assert "stale" not in text
