import re

import fmha
from fmha.testing import assert_close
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
    assert_close((variables["out"], variables["lse"]), *args, **options)


def test_links_between_pages_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([\w/.-]+\.md)", page.read_text())]
    assert {page.name for page in PAGES[1:]} <= {
        link.removeprefix("docs/") for page, link in links if page == PAGES[0]
    }
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []
