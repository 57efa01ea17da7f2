"""Builds and runs a kernel written for harness.h, on an emulated target or on the current GPU."""

import ctypes
import subprocess
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tools import emulator
from tools.emulator.build import HIP, Unit, build
from tools.toolchain import ROOT

# Takes which kernel, its input, its output and the number of blocks.
Runner = Callable[[int, Tensor, Tensor, int], None]
_INCLUDE = f"-I{Path(__file__).parent}"


def _call(library: ctypes.CDLL, which: int, given: Tensor, output: Tensor, blocks: int) -> None:
    library.run_kernel.restype = ctypes.c_char_p
    pointers = (ctypes.c_void_p(tensor.data_ptr()) for tensor in (given, output))
    if error := library.run_kernel(which, *pointers, blocks):
        raise RuntimeError(error.decode())


def emulated_library(source: Path, target: str) -> Path:
    return build(target, [Unit(source, flags=(_INCLUDE,))], with_ops=False)


class EmulatedRunner:
    def __init__(self, source: Path, target: str, **settings: Any) -> None:
        self.device = emulator.EmulatedDevice(emulated_library(source, target), target, **settings)

    def __call__(self, which: int, given: Tensor, output: Tensor, blocks: int) -> None:
        with self.device.launching({"input": given, "output": output}, ("output",)):
            _call(self.device.machine.library, which, given, output, blocks)


def gpu_target() -> str:
    """The emulated target whose instructions the current GPU has."""
    if torch.version.hip:
        return torch.cuda.get_device_properties().gcnArchName.split(":")[0]
    return "sm_90a" if torch.cuda.get_device_capability() == (9, 0) else "sm_80"


def compile_for_gpu(source: Path, compiler: list[str], library: Path) -> None:
    library.parent.mkdir(parents=True, exist_ok=True)
    flags = ["-std=c++17", "-O3", "-shared", f"-I{HIP}", _INCLUDE, '-DFMHA_BUILT_TARGETS=""']
    subprocess.run([*compiler, *flags, str(source), "-o", str(library)], check=True)


def nvcc_command(home: Path, architecture: str) -> list[str]:
    code = f"-gencode=arch=compute_{architecture},code=sm_{architecture}"
    # With the runtime that torch has loaded, as the library is.
    return [
        str(home / "bin" / "nvcc"),
        code,
        "--expt-relaxed-constexpr",
        "-Xcompiler=-fPIC",
        "-cudart=shared",
    ]


@cache
def gpu_runner(source: Path) -> Runner:
    from torch.utils import cpp_extension  # warns where there is no GPU

    if torch.version.hip:
        compiler = [f"{cpp_extension.ROCM_HOME}/bin/hipcc", f"--offload-arch={gpu_target()}", "-fPIC"]
    else:
        number = "90a" if gpu_target() == "sm_90a" else "{}{}".format(*torch.cuda.get_device_capability())
        compiler = nvcc_command(Path(str(cpp_extension.CUDA_HOME)), number)
    path = ROOT / "build" / "probes" / f"{source.stem}.so"
    compile_for_gpu(source, compiler, path)
    library = ctypes.CDLL(str(path))

    def run(which: int, given: Tensor, output: Tensor, blocks: int) -> None:
        on_gpu = given.cuda(), output.cuda()
        torch.cuda.synchronize()
        _call(library, which, *on_gpu, blocks)
        torch.cuda.synchronize()
        output.copy_(on_gpu[1])

    return run
