"""Each instruction does what its vendor describes, emulated and on a real GPU."""

import pytest
import torch

from tests.backends import needs_gpu
from tools import probes, toolchain
from tools.probes import harness

EMULATED = [(target, name) for target, checks in probes.PROBES.items() for name in checks]
GPU_TARGET = harness.gpu_target() if torch.cuda.is_available() else "sm_80"
ON_THIS_GPU = [pytest.param(name, marks=needs_gpu()) for name in probes.PROBES.get(GPU_TARGET, ())]


@pytest.mark.parametrize(("target", "name"), EMULATED)
def test_emulated_instruction(target, name):
    probes.check(name, target, harness.EmulatedRunner(probes.SOURCE, target))


@pytest.mark.parametrize("name", ON_THIS_GPU)
def test_real_instruction(name):
    probes.check(name, GPU_TARGET, harness.gpu_runner(probes.SOURCE))


@pytest.mark.slow
@pytest.mark.parametrize("target", [*probes.PROBES, "sm_89"])
def test_probes_compile_for_hardware(target, tmp_path):
    if target in toolchain.AMD_TARGETS:
        compiler = [*toolchain.hip_compiler(), f"--offload-arch={target}", "-D__HIP_PLATFORM_AMD__", "-fPIC"]
    else:
        compiler = harness.nvcc_command(toolchain.cuda_home(), target.removeprefix("sm_"))
    harness.compile_for_gpu(probes.SOURCE, compiler, tmp_path / "probes.so")
    assert b"ProbeKernel" in (tmp_path / "probes.so").read_bytes()
