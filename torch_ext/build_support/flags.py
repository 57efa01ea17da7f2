"""The compiler flags that do not depend on the vendor. The tools and CI use them too."""

import os

# The library uses only the stable ABI of torch 2.10, so it loads in that release and in every later one.
STABLE_ABI = "-DTORCH_TARGET_VERSION=0x020a000000000000"
HOST_FLAGS = ["-std=c++17", "-O3", "-g0", "-fvisibility=hidden", STABLE_ABI]
GPU_FLAGS = ["-std=c++17", "-O3"]


def sanitizer_flags() -> list[str]:
    """The flags that FMHA_SANITIZE asks for, as ci/sanitize does. They instrument only the host code."""
    if not (checks := os.environ.get("FMHA_SANITIZE")):
        return []
    return [f"-fsanitize={checks}", "-fno-sanitize-recover=all", "-O1", "-g1"]
