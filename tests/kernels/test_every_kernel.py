import pytest
import torch

from tests.backends import EMULATED, REAL_GPU, needs_gpu, on
from tests.kernels.every_kernel import SMALL_KERNEL_CHECKS, check_kernel, target_of
from tools.registry import configs_for

# Without a GPU, one case is left to show as skipped.
ON_THE_GPU = configs_for(target_of("cuda")) if torch.cuda.is_available() else [None]
CASES = [
    *(pytest.param(target, c, id=f"{target}-{c.name}") for target in EMULATED for c in configs_for(target)),
    *(pytest.param("gpu", c, id=f"gpu-{c and c.name}", marks=needs_gpu()) for c in ON_THE_GPU),
]


@pytest.mark.parametrize(("backend", "config"), CASES, indirect=["backend"])
def test_kernel_matches_the_reference(backend, config, monkeypatch):
    with torch.device(backend.device):
        check_kernel(backend, config, monkeypatch)


@on(REAL_GPU)
@pytest.mark.parametrize("name", SMALL_KERNEL_CHECKS)
def test_small_kernel(backend, name):
    with torch.device(backend.device):
        SMALL_KERNEL_CHECKS[name](backend)
