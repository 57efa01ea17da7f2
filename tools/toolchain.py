"""Finds the GPU compilers and disassemblers of a machine that may have no GPU."""

import os
import shlex
import shutil
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
AMD_TARGETS = ("gfx942", "gfx950")
NVIDIA_TARGETS = ("sm_80", "sm_89", "sm_90a", "sm_100f", "sm_120")

# Debian has clang and the HIP 5.2 headers but no device libraries, which the kernels do without.
_HIP_FLAGS = ("-x", "hip", "--rocm-path=/usr", "-nogpulib", "-D__AMDGCN_WAVEFRONT_SIZE=64")


class MissingToolError(RuntimeError):
    pass


def find(name: str) -> Path:
    """Prefers Debian's LLVM 22, and then ROCm's, since an older one does not know gfx950."""
    rocm = os.environ.get("ROCM_HOME") or os.environ.get("ROCM_PATH") or "/opt/rocm"
    if path := shutil.which(f"{name}-22") or shutil.which(f"{rocm}/llvm/bin/{name}") or shutil.which(name):
        return Path(path)
    raise MissingToolError(f"{name} is not on PATH; ci/install-tools installs it")


def hip_compiler(clang: Path | None = None) -> list[str]:
    clang = clang or find("clang++")
    if not Path("/usr/include/hip/hip_runtime.h").exists():
        raise MissingToolError(
            "the HIP headers (libamdhip64-dev) are missing; ci/install-tools installs them"
        )
    return [str(clang), *_HIP_FLAGS]


def write_hipcc(home: Path, command: list[str]) -> Path:
    """Debian has no ROCm tree, so this makes `home` one, whose hipcc runs `command`."""
    hipcc = home / "bin" / "hipcc"
    hipcc.parent.mkdir(parents=True, exist_ok=True)
    hipcc.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
    hipcc.chmod(0o755)
    return hipcc


def cuda_home() -> Path:
    for home in (os.environ.get("CUDA_HOME"), "/usr/local/cuda"):
        if home and Path(home, "bin", "nvcc").exists():
            return Path(home)
    return find("nvcc").resolve().parents[1]
