"""What the machine code says of each attention kernel."""

import subprocess
import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tools.emulator.build import run_compiler
from tools.machine_code import CompiledKernel
from tools.report import main_loop

# KiB of shared memory in a compute unit. NVIDIA keeps one more for each block.
_SHARED_PER_UNIT = {"gfx942": 64, "gfx950": 160, "sm_80": 164, "sm_90a": 228, "sm_100f": 228, "sm_120": 100}
_REGISTERS_PER_LANE = 512  # of each of a unit's four schedulers, on all of these


class Shape(NamedTuple):
    threads: int
    shared_bytes: int
    steps: int


@cache
def _tile_table() -> dict[tuple[str, int, str], Shape]:
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "table")
        run_compiler([Path(__file__).with_name("tile_table.cpp"), "-o", program])
        rows = [line.split() for line in subprocess.check_output([program], text=True).splitlines()]
    return {(target, int(bucket), kind): Shape(*map(int, rest)) for target, bucket, kind, *rest in rows}


def _waves_per_scheduler(kernel: CompiledKernel, shape: Shape) -> float:
    amd = kernel.target.startswith("gfx")
    waves = shape.threads / (64 if amd else 32) / 4
    allocated = -(-(kernel.resources.registers or 1) // 8) * 8
    by_registers = min(_REGISTERS_PER_LANE // allocated, 8) // waves
    by_shared = _SHARED_PER_UNIT[kernel.target] * 1024 // (shape.shared_bytes + (0 if amd else 1024))
    return min(by_registers, by_shared) * waves


def rows_of(kernel: CompiledKernel) -> Iterator[tuple[str, dict[str, float]]]:
    """The general kernels of AMD get further rows, for their paths through FP8 and the vectorized layout."""
    if not kernel.variant:
        return
    amd = kernel.target.startswith("gfx")
    _, bucket, kind = kernel.variant
    shape = _tile_table()[kernel.target if amd else "sm_90a", bucket, kind]
    paths = {"": main_loop.LINEAR}
    if amd and kind == "general":
        paths |= {", FP8": main_loop.FP8, ", vectorized": main_loop.VECTORIZED}
    for suffix, marks in paths.items():
        tile = main_loop.steady_state(kernel.instructions, shape.steps, marks)
        counts = main_loop.by_class(tile)
        row = {
            "registers": kernel.resources.registers or 0,
            "spills": (kernel.resources.spills or 0) + (kernel.resources.scalar_spills or 0),
            "shared KiB": round(shape.shared_bytes / 1024),
            "waves": _waves_per_scheduler(kernel, shape),
            "matrix": counts["matrix"],
        }
        for name in ("vector", "shared", "global", "scalar"):
            row[f"{name}/matrix"] = round(counts[name] / counts["matrix"], 2)
        yield f"{kernel.target} {kernel.name}{suffix}", row
