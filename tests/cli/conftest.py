import json
from dataclasses import dataclass

import pytest

from fmha.cli import main
from tests.cli.samples import Samples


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
