"""Builds fmha's library for the torch that is installed: ROCm, CUDA, or the CPU alone."""

import sys
from contextlib import nullcontext
from pathlib import Path

import torch
from setuptools import setup
from torch.utils import cpp_extension

sys.path.insert(0, str(Path(__file__).resolve().parent))  # pip does not put the checkout on the path

from torch_ext.build_support.extension import local_version, make_extension
from torch_ext.build_support.ptxas import refusing_serialised_wgmma
from torch_ext.build_support.toolkit import require_gpu_libraries, say

RELEASE = "0.1.0"

LIBRARY, TARGETS = make_extension()
VERSION = f"{RELEASE}+{local_version(TARGETS)}"
LIBRARY.define_macros.append(("FMHA_VERSION", f'"{VERSION}"'))  # becomes fmha.__version__


class Build(cpp_extension.BuildExtension):
    def build_extensions(self) -> None:
        with refusing_serialised_wgmma(Path(self.build_temp)) if "sm_90a" in TARGETS else nullcontext():
            super().build_extensions()

    def run(self) -> None:
        if TARGETS:
            require_gpu_libraries(LIBRARY)
        # setuptools compares only file times, but the targets may have changed; ninja knows.
        self.force = True
        super().run()
        say(f"built for {', '.join(['the CPU', *TARGETS])} with torch {torch.__version__}")


setup(
    version=RELEASE if "sdist" in sys.argv else VERSION,  # an sdist suits every vendor
    ext_modules=[LIBRARY],
    cmdclass={"build_ext": Build},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
