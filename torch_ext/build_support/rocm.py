"""Configures the build for AMD GPUs."""

import os
import re
import subprocess
import tempfile
from pathlib import Path

import torch
from torch.utils import cpp_extension

from .toolkit import GpuBuild, keep_supported, recent_enough, say, split_list, toolkit_compiler

# The first ROCm release that compiles each target. ROCm 6.1's LLVM 17 cannot emit the kernels' wait states.
ROCM_TARGETS = {"gfx942": (6, 2), "gfx950": (7, 0)}


def configure() -> GpuBuild:
    if cpp_extension.ROCM_HOME is None:
        raise SystemExit("fmha: ROCm was not found for this ROCm torch; set ROCM_HOME or FMHA_CPU_ONLY=1")
    hipcc = toolkit_compiler("ROCM_HOME", cpp_extension.ROCM_HOME, "hipcc")
    targets = rocm_targets(rocm_release(hipcc))
    flags = [*(f"--offload-arch={target}" for target in targets), *hipcc_tuning(hipcc, targets[0])]
    return GpuBuild(targets, flags, source_root=Path("build", "hipify"))


def rocm_release(hipcc: Path) -> tuple[int, ...]:
    """The release of hipcc, which may differ from torch's. A plain clang names none, so torch's is used."""
    banner = subprocess.run([hipcc, "--version"], text=True, capture_output=True).stdout
    named = re.search(r"HIP version: (\d+\.\d+)", banner)
    return tuple(map(int, (named[1] if named else str(torch.version.hip)).split(".")[:2]))


def rocm_targets(release: tuple[int, ...]) -> list[str]:
    wanted = split_list(os.environ.get("PYTORCH_ROCM_ARCH", "")) or list(ROCM_TARGETS)
    known = [target for target in wanted if target.split(":")[0] in ROCM_TARGETS]
    supported = keep_supported("PYTORCH_ROCM_ARCH", wanted, known, " and ".join(ROCM_TARGETS))
    return recent_enough(supported, ROCM_TARGETS, "ROCm", release)


def hipcc_tuning(hipcc: Path, target: str) -> list[str]:
    """The flags that keep MFMA results in VGPRs, if this hipcc has them.

    Without them, LLVM keeps the results in AGPRs at head size 256, and copies them back and forth. ROCm 7.2
    has the option and 7.1 does not. hipcc's release may differ from torch's, so this tries the option.
    """
    plain, flags = [f"--offload-arch={target}"], ["-mllvm", "-amdgpu-mfma-vgpr-form"]
    if _compile_empty_file(hipcc, [*plain, *flags]).returncode == 0:
        return flags
    if (result := _compile_empty_file(hipcc, plain)).returncode != 0:
        raise SystemExit(f"fmha: {hipcc} does not compile for {target}; check ROCM_HOME\n{result.stderr}")
    say(f"this hipcc lacks {flags[1]}, so head sizes above 128 take more instructions than under ROCm 7.2")
    return ["-DFMHA_MFMA_RESULTS_IN_AGPRS"]


def _compile_empty_file(hipcc: Path, flags: list[str]) -> subprocess.CompletedProcess[str]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "empty.hip").touch()
        command = [str(hipcc), *flags, "--cuda-device-only", "-c", f"{folder}/empty.hip"]
        return subprocess.run([*command, "-o", f"{folder}/empty.o"], text=True, capture_output=True)
