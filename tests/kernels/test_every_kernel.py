import pytest
import torch

from tests.backends import REAL_GPU, on
from tests.kernels.every_kernel import CALLS


@on(REAL_GPU)
@pytest.mark.parametrize("name", CALLS)
def test_kernel_matches_the_reference(backend, name):
    with torch.device(backend.device):
        CALLS[name](backend)
