import re

import torch

import fmha
from fmha.testing import assert_close
from fmha.testing.batch import move
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_example_runs(monkeypatch):
    calls, op = [], fmha.batch_prefill
    monkeypatch.setattr(
        fmha, "batch_prefill", lambda *args, **options: calls.append((args, options)) or op(*args, **options)
    )
    variables = {}
    exec(re.search(r"```python\n(.*?)```", PAGES[0].read_text(), re.DOTALL)[1], variables)
    [(args, options)] = calls
    assert variables["out"].is_cuda == torch.cuda.is_available()
    options = dict(zip(options, move(options.values(), "cpu"), strict=True))
    assert_close((variables["out"].cpu(), variables["lse"].cpu()), *move(args, "cpu"), **options)


def test_links_between_pages_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([\w/.-]+\.md)", page.read_text())]
    assert {page.name for page in PAGES[1:]} <= {
        link.removeprefix("docs/") for page, link in links if page == PAGES[0]
    }
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []
