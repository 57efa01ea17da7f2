import json
from dataclasses import dataclass

import pytest

from fmha.cli import main
from tests.cli.samples import Samples
from tests.helpers import run_python

_CAPPED = """
import resource, sys, torch
import fmha.cli.inspect, fmha.testing
torch.set_num_threads(1)
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + int(sys.argv[1]), -1))
sys.exit(fmha.cli.main(sys.argv[2:]))
"""


def run_with_little_memory(spare_bytes, *args):
    """Runs the `fmha` command in a process that may map only so much more than its imports take."""
    return run_python("-c", _CAPPED, spare_bytes, *args)


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def objects(self):
        assert (self.status, self.err) == (0, "")
        return json.loads(self.out)["objects"]

    @property
    def error(self):
        """The message of a refusal, which is one line and all that is printed."""
        assert (self.status, self.out) == (2, "")
        (line,) = self.err.splitlines()
        return line


@pytest.fixture
def cli(capfd):
    """Runs the `fmha` command in this process."""
    return lambda *args: Outcome(main(list(map(str, args))), *capfd.readouterr())


@pytest.fixture(scope="session")
def samples(tmp_path_factory):
    return Samples(tmp_path_factory.mktemp("samples"))
