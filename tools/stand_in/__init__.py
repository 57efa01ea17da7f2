"""A stand-in for the CUDA and HIP runtimes, whose launches of fmha's kernels execute in the emulator.

`python -m tools.stand_in` runs a command over it. This module holds what a test can then ask of it.
"""

import ctypes

# Both runtimes give this error the same number.
INVALID_VALUE = 1


def runtime() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def plan_failure(function: str, error: int, *, after: int = 0) -> None:
    """Makes one call of the runtime's `function` fail, after that many more have succeeded."""
    runtime().stand_in_plan_failure(function.encode(), after, error)


def launch_counts() -> dict[str, int]:
    """Each kernel that fmha's library has registered, and how often this process has launched it."""
    counts = {}

    @ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int)
    def visit(name: bytes, launches: int) -> None:
        counts[name.decode()] = launches

    runtime().stand_in_visit_kernels(visit)
    return counts
