import shutil

import pytest

from tests.backends import Backend


@pytest.fixture
def interpreted():
    """Makes a back end that runs nvcc's PTX for a target."""
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc; see ci/install-tools")
    return lambda target, **settings: Backend.named(target, compiled=True, **settings)
