import re

from tests.helpers import ROOT


def test_the_workflow_has_a_job_for_each_stage():
    [stages] = re.findall(r"^accepted=\((.*)\)", (ROOT / "ci/nightly").read_text(), re.MULTILINE)
    [jobs] = re.findall(
        r"'schedule' && '\[(.*?)\]'", (ROOT / ".github/workflows/ci.yml").read_text(), re.DOTALL
    )
    assert re.findall(r"[\w-]+", jobs) == stages.split()
