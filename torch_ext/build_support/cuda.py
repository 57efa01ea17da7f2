"""Configures the build for NVIDIA GPUs."""

import os
import re
import shlex
import subprocess

import torch
from torch.utils import cpp_extension

from .toolkit import GpuBuild, keep_supported, recent_enough, say, split_list, toolkit_compiler

# The first CUDA release that compiles each target. A later GPU that has no machine code here compiles the PTX
# when it loads the library.
CUDA_TARGETS = {
    "sm_80": (11, 8),
    "sm_89": (11, 8),
    "sm_90a": (12, 0),
    "sm_100f": (12, 9),
    "sm_120": (12, 8),
    "compute_90": (11, 8),
}
CUDA_NAMES = {"Ampere": "8.0", "Ada": "8.9", "Hopper": "9.0a", "Blackwell": "10.0f;12.0"}


def configure() -> GpuBuild:
    if not cpp_extension.CUDA_HOME:
        _check_cpu_build_is_intended()
        return GpuBuild()
    targets = cuda_targets()
    flags = [f"-gencode=arch=compute_{target.split('_')[1]},code={target}" for target in targets]
    return GpuBuild(targets, flags, nvcc_library_folders())


def cuda_targets() -> list[str]:
    """The targets to build, named like `sm_90a` for machine code and like `compute_90a` for PTX."""
    text = os.environ.get("TORCH_CUDA_ARCH_LIST", "")
    for name, numbers in CUDA_NAMES.items():
        text = text.replace(name, numbers)
    if not (wanted := split_list(text)):
        release = re.findall(r"release (\d+)\.(\d+)", _nvcc("--version"))
        return recent_enough(list(CUDA_TARGETS), CUDA_TARGETS, "CUDA", tuple(map(int, release[0])))
    supported = [entry for entry in wanted if re.fullmatch(r"([89]|\d\d)\.\d[af]?(\+PTX)?", entry)]
    targets = []
    for entry in keep_supported(
        "TORCH_CUDA_ARCH_LIST", wanted, supported, "compute capability 8.0 and later"
    ):
        number = entry.removesuffix("+PTX").replace(".", "")
        targets.append("sm_90a" if number == "90" else f"sm_{number}")  # the same GPUs, with wgmma
        if entry.endswith("+PTX"):
            targets.append(f"compute_{number}")
    return list(dict.fromkeys(targets))


def nvcc_library_folders() -> list[str]:
    """Asks nvcc, because torch derives CUDA_HOME from nvcc's path, which may be a wrapper script or link."""
    settings = re.findall(r"^#\$ LIBRARIES=(.*)", _nvcc("--dryrun", "-c", "empty.cu"), re.MULTILINE)
    return [flag.removeprefix("-L") for flag in shlex.split(" ".join(settings)) if flag.startswith("-L")]


def _nvcc(*arguments: str) -> str:
    command = [str(toolkit_compiler("CUDA_HOME", cpp_extension.CUDA_HOME, "nvcc")), *arguments]
    result = subprocess.run(command, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    if result.returncode != 0:
        raise SystemExit(f"fmha: `{shlex.join(command)}` fails; check CUDA_HOME\n{result.stdout}")
    return result.stdout


def _check_cpu_build_is_intended() -> None:
    """PyPI's default torch is a CUDA build even on a machine without a GPU, so nvcc may be missing."""
    if os.environ.get("TORCH_CUDA_ARCH_LIST"):
        raise SystemExit("fmha: TORCH_CUDA_ARCH_LIST is set, but nvcc was not found; set CUDA_HOME")
    if torch.cuda.device_count() > 0:  # this is an error, because pip would hide a notice
        raise SystemExit(
            "fmha: this machine has a GPU, but nvcc was not found; install the CUDA toolkit and set "
            "CUDA_HOME, or set FMHA_CPU_ONLY=1 to build without the GPU kernels"
        )
    say("this torch is built for CUDA, but nvcc was not found; set CUDA_HOME to build the GPU kernels")
