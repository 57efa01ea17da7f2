"""The report follows the right path through NVIDIA's machine code, and the kernels meet their budgets."""

import subprocess

import pytest

from tools import registry, toolchain
from tools.machine_code import Instruction, read_kernels
from tools.probes.harness import nvcc_command
from tools.report import nvidia_loops


def assemble(*lines):
    """Each line is an opcode, `label: opcode`, or `BRA label`, which is conditional."""
    labels = {line.partition(":")[0]: at for at, line in enumerate(lines) if ":" in line}
    words = [line.rpartition(":")[2].split() for line in lines]
    return [Instruction(at, w[0], "", labels.get(w[-1]), w[0] == "BRA") for at, w in enumerate(words)]


def test_the_paths_through_a_persistent_kernel():
    mask = ["ISETP", "FSEL"] * 32
    loops = nvidia_loops.Loops(
        assemble(
            "BRA producer",
            *["item: HGMMA", "BRA tile", *mask],
            *[
                "tile: HGMMA",
                "HGMMA",
                "BRA plain",
                *mask,
                "plain: MUFU",
                "BRA kept",
                "FMUL",
                "kept: BRA tile",
            ],
            *["HGMMA", "STG", "BRA item", "EXIT"],
            *["producer: LDGSTS", "copies: LDGSTS", "LDGSTS", "BRA copies", "BRA producer", "EXIT"],
        )
    )
    assert [each.opcode for each in loops.usual_tile()] == ["HGMMA", "HGMMA", "BRA", "MUFU", "BRA", "BRA"]
    assert len(loops.masked_tile()) == 6 + len(mask)
    assert [each.opcode for each in loops.producer_tile()] == ["LDGSTS", "LDGSTS", "BRA"]


BUDGETS = {
    ("90a", "sm90a_wgmma_d128_bf16"): [
        {"instructions": 490, "more if masked": 200, "generic accesses": 0},
        {"instructions": 260, "waits for copies": 0},
    ],
    ("80", "sm80_prefill_m128_d128_bf16"): [
        {"stalls/HMMA": 10.5, "more if masked": 200, "generic accesses": 0}
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "name"), BUDGETS)
def test_a_main_loop_meets_its_budget(architecture, name, tmp_path):
    [source] = registry.instances(registry.configs_for(f"sm_{architecture}", patterns=name))
    flags = ["-std=c++17", "-O3", "-cubin", f"-I{registry.HIP}", '-DFMHA_BUILT_TARGETS=""']
    compiler = nvcc_command(toolchain.cuda_home(), architecture)
    subprocess.run([*compiler, *flags, source, "-o", tmp_path / "kernel.cubin"], check=True)
    [kernel] = read_kernels(tmp_path / "kernel.cubin")
    for (_, row), budget in zip(nvidia_loops.rows_of(kernel), BUDGETS[architecture, name], strict=True):
        assert row["stalls"] >= row["instructions"]  # so the stall counts were read
        assert {column: row[column] for column in budget if row[column] > budget[column]} == {}
