import re

from tests.helpers import ROOT


def snippets(page, language="python"):
    """The code blocks of a page under docs/."""
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.M | re.S)
