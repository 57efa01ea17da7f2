"""The checks on compiled code can fail, and a GPU that the build does not cover is named."""

import math
import subprocess

import pytest
import torch

from fmha.code_objects import Kernel
from fmha.testing import save_case
from tools.cross_compile import problems_of
from tools.emulator.build import run_compiler
from tools.machine_code import CompiledKernel, Instruction
from tools.mutate.mutants import find_mutants
from tools.mutate.survivors import EXPLAINED
from tools.report import main_loop, rescales
from tools.report.__main__ import regressions

ATTENTION = "9attentionINS_29gfx942_prefill_m256_d128_bf16E"


@pytest.mark.parametrize(
    ("resources", "opcode", "problems"),
    [
        ({}, "v_mfma_f32_32x32x8_bf16", []),
        ({}, "v_fma_f32", ["has no v_mfma_f32_32x32x8"]),
        ({"spills": 0, "scalar_spills": 3}, "v_mfma_f32_32x32x8_bf16", ["spills (0 vector, 3 scalar)"]),
        ({"scratch_bytes": 16}, "v_mfma_f32_32x32x8_bf16", ["uses 16 bytes of scratch"]),
        ({"shared_bytes": 65537}, "v_mfma_f32_32x32x8_bf16", ["uses 65537 bytes of shared memory"]),
    ],
)
def test_cross_compile_check(resources, opcode, problems):
    assert (
        problems_of(CompiledKernel("gfx942", Kernel(ATTENTION, **resources), [Instruction(0, opcode, "")]))
        == problems
    )


def test_the_mutants_fit_the_source():
    """Only ci/nightly runs them. Finding them fails if a planted fault's text has changed."""
    assert EXPLAINED.keys() <= {mutant.name for mutant in find_mutants()}


def test_main_loop_leaves_out_the_masked_branch():
    listing = [
        ("v_mov_b32", "", None),
        ("s_barrier", "", None),
        ("global_load_dwordx4", "", None),
        ("s_waitcnt", "vmcnt(0)", None),
        ("v_mfma", "", None),
        ("s_cbranch_vccz", "", 7),
        ("v_cndmask_b32", "", None),
        ("v_exp_f32", "", None),
        ("s_cbranch_scc1", "", 1),
        ("s_endpgm", "", None),
    ]
    code = [
        Instruction(at, opcode, operands, to, to is not None)
        for at, (opcode, operands, to) in enumerate(listing)
    ]
    tile = main_loop.steady_state(code, steps=1)
    assert [each.address for each in tile] == [1, 2, 3, 4, 5, 7, 8]
    assert main_loop.by_class(tile) == {"matrix": 1, "vector": 1, "global": 1, "scalar": 4}


def test_rescales_are_counted_by_warp_and_step():
    """One row of the first warp rises by 3 with each of seven steps, and no row of the second does."""
    logits = torch.zeros(64, 7 * 32)
    logits[5] = torch.arange(7 * 32) // 32 * 3
    assert rescales.count_steps(logits, threshold=0) == (6, 12)
    assert rescales.count_steps(logits, threshold=8) == (2, 12)


def test_rescales_are_counted_in_a_saved_case(tmp_path):
    """Of two KV heads, one has scores that rise by 3 in base 2 with each of seven steps."""
    k = torch.zeros(1, 7 * 32, 2, 8)
    k[0, :, 0, 0] = torch.arange(7 * 32) // 32 * 3
    indices = torch.tensor([0, 1]), torch.tensor([[0]])
    options = dict(seqlens_k=torch.tensor([7 * 32]), softmax_scale=math.log(2))
    save_case(tmp_path / "case", torch.ones(1, 2, 8), k, k, *indices, **options)
    assert list(rescales.shares(rescales.saved_logits(tmp_path / "case")).values()) == [50, 16.7]


def test_only_worse_counts_fail_the_report():
    recorded = {"kernel": {"registers": 200, "waves": 2}}
    assert regressions({"kernel": {"registers": 190, "waves": 3}}, recorded) == []
    assert len(regressions({"kernel": {"registers": 201, "waves": 1}}, recorded)) == 2
    assert len(regressions({}, recorded)) == 1


def test_a_gpu_that_the_build_does_not_cover(tmp_path):
    """The error names the GPU, what was built and how to rebuild (flash-attention 1785)."""
    (tmp_path / "explain.cpp").write_text(
        '#include <cstdio>\n#include "host/device.h"\n'
        'int main() { std::puts(fmha::explain_uncovered({"MI355X", "gfx950"}, "gfx942", "ARCH").c_str()); }'
    )
    run_compiler([tmp_path / "explain.cpp", "-o", tmp_path / "explain"])
    message = subprocess.check_output([tmp_path / "explain"], text=True)
    for part in ("no kernel for MI355X", "this build holds gfx942", "ARCH=gfx950 pip install"):
        assert part in message
