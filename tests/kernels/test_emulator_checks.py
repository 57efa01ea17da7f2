"""Each of the emulator's checks finds its fault, whichever way the fibers happen to run."""

import re
from pathlib import Path

import pytest
import torch

from tools import emulator
from tools.probes.harness import EmulatedRunner

SOURCE = Path(__file__).with_name("faulty_kernels.cu")
FAULTS = [
    pytest.param(int(match[1]), number, match[2], match[3], id=f"{match[1]}-{match[2]}")
    for number, line in enumerate(SOURCE.read_text().splitlines(), 1)
    if (match := re.search(r"case (\d+):.*// (\w+): (.*)", line))
]


@pytest.mark.parametrize("eager", [False, True], ids=["late", "eager"])
@pytest.mark.parametrize(("which", "line", "check", "words"), FAULTS)
def test_fault_is_found_and_placed(which, line, check, words, eager):
    every_other = torch.zeros(16, dtype=torch.int32)[::2]
    with pytest.raises(emulator.CheckError, match=f"^{check}: .*{re.escape(words)}") as caught:
        EmulatedRunner(SOURCE, "sm_90a", eager=eager)(which, every_other, torch.zeros(4), 2)
    assert f"{SOURCE.name}:{line}" in str(caught.value)
    assert re.search(r"in fmha::FaultyKernel at .*, block \d, warp \d, lane \d+$", str(caught.value))


def test_bank_conflicts_are_counted():
    runner = EmulatedRunner(SOURCE, "sm_90a", count_bank_conflicts=True)
    runner(22, torch.zeros(1), torch.zeros(1), 1)
    assert (runner.device.counts.operand_reads, runner.device.counts.bank_conflicts) == (4, 4 * 7)


def test_unknown_target_is_named():
    with pytest.raises(ValueError, match=r"gfx942.*got 'gfx90a'"):
        emulator.emulate("gfx90a")
