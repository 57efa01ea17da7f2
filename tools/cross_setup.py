"""Runs setup.py's ROCm or CUDA branch under a CPU-only torch, by making torch look like a GPU build.

Usage: python -m tools.cross_setup {rocm,cuda} TOOLKIT_HOME [arguments of setup.py]
"""

import runpy
import sys
from typing import Any

import torch
from torch.utils import cpp_extension

# A CPU torch lacks these. The library needs none: it reaches torch through the stable ABI alone.
GPU_TORCH_LIBRARIES = {"c10_hip", "torch_hip", "c10_cuda", "torch_cuda"}


def main() -> None:
    vendor, home, *setup_arguments = sys.argv[1:]
    if vendor == "rocm":
        torch.version.hip, torch.version.cuda = "7.0", None
        overrides = {"ROCM_HOME": home, "IS_HIP_EXTENSION": True, "ROCM_VERSION": (7, 0)}
    else:
        torch.version.hip, torch.version.cuda = None, "present"
        overrides = {"CUDA_HOME": home, "IS_HIP_EXTENSION": False, "_check_cuda_version": lambda *_: None}
    make_extension = cpp_extension.CUDAExtension

    def without_gpu_torch(*args: Any, **options: Any) -> Any:
        extension = make_extension(*args, **options)
        extension.libraries = [name for name in extension.libraries if name not in GPU_TORCH_LIBRARIES]
        # A GPU torch would load the runtime.
        extension.runtime_library_dirs = [f"{home}/lib64", f"{home}/lib"]
        return extension

    vars(cpp_extension).update(overrides, CUDAExtension=without_gpu_torch)
    sys.argv = ["setup.py", *setup_arguments]
    runpy.run_path("setup.py", run_name="__main__")


if __name__ == "__main__":
    main()
