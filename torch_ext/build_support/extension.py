"""Describes the library to setuptools, for the torch that is installed."""

import os

import torch
from setuptools import Extension
from torch.utils import cpp_extension

from . import cuda, rocm
from .flags import GPU_FLAGS, HOST_FLAGS, sanitizer_flags
from .sources import SOURCE_ROOTS, native_files, translation_units
from .toolkit import GpuBuild, say


def make_extension() -> tuple[Extension, list[str]]:
    """The library, and the GPU targets that it will hold."""
    gpu = _configure_gpu()
    built_targets = f'-DFMHA_BUILT_TARGETS="{",".join(gpu.targets)}"'
    extension_type = cpp_extension.CUDAExtension if gpu.targets else cpp_extension.CppExtension
    extension = extension_type(
        "fmha._C",
        [str(path) for path in translation_units(gpu)],
        include_dirs=[str((gpu.source_root / folder).resolve()) for folder in SOURCE_ROOTS],
        library_dirs=gpu.library_folders,
        libraries=["dl"] if gpu.targets else [],
        depends=[str(path) for path in native_files()],
        extra_compile_args={
            "cxx": [*HOST_FLAGS, *sanitizer_flags(), built_targets],
            "nvcc": [*GPU_FLAGS, *gpu.compiler_flags, built_targets],
        },
        extra_link_args=sanitizer_flags(),
        py_limited_api=True,
    )
    return extension, gpu.targets


def local_version(targets: list[str]) -> str:
    """What follows the `+` of the version. As in torch's own version, it names what was built."""
    if not targets:
        return "cpu"
    if torch.version.hip:
        return f"rocm{'.'.join(torch.version.hip.split('.')[:2])}"
    return f"cu{str(torch.version.cuda).replace('.', '')}"


def _configure_gpu() -> GpuBuild:
    if os.environ.get("FMHA_CPU_ONLY") == "1":
        say("leaving out the GPU kernels, as FMHA_CPU_ONLY asks")
        return GpuBuild()
    if torch.version.hip:
        return rocm.configure()
    return cuda.configure() if torch.version.cuda else GpuBuild()
