import pytest

from tools import emulator


@pytest.fixture(autouse=True)
def host_compiler():
    if reason := emulator.missing_compiler():
        pytest.skip(reason)
