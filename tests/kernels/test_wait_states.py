"""Each wait-state rule passes two instructions with just enough between them, and fails with one less."""

import pytest

from tests.kernels.test_amd_code import program, pytestmark
from tools.amd_code.wait_states import RULES, hazards

__all__ = ["pytestmark"]

MFMA = "v_mfma_f32_32x32x8_f16 v[32:47], v[20:21], v[22:23], v[32:47]"
SHORT_MFMA = "v_mfma_f32_16x16x16_f16 v[32:35], v[20:21], v[22:23], v[32:35]"
LONG_MFMA = "v_mfma_f32_32x32x64_f8f6f4 v[32:47], v[0:7], v[8:15], v[32:47]"
USE = "v_mov_b32 v1, v47"
WRITE_EXEC, WRITE_VECTOR, WRITE_SCALAR = (
    "v_cmpx_eq_u32 vcc, v0, v1",
    "v_mov_b32 v20, 0",
    "v_readfirstlane_b32 s4, v0",
)
DPP = "v_mov_b32_dpp v1, v20 row_shr:1"

# The first instruction, the second, and the wait states on gfx942 and gfx950.
PAIRS = [
    (MFMA, USE, 11, 12),
    (MFMA, "v_mov_b32 v33, 0", 11, 12),
    (MFMA, "ds_write_b32 v0, v40", 11, 12),
    (MFMA, "global_load_dword v40, v[4:5], off", 11, 12),
    (MFMA.replace("v[32:47]", "a[32:47]"), "v_accvgpr_read_b32 v0, a32", 11, 12),
    (SHORT_MFMA, "v_mov_b32 v1, v35", 7, 8),
    (LONG_MFMA, USE, None, 20),
    (MFMA, "v_mfma_f32_32x32x8_f16 v[0:15], v[32:33], v[22:23], 0", 11, 12),
    (MFMA, SHORT_MFMA, 9, 10),
    (SHORT_MFMA, "v_mfma_f32_16x16x32_f16 v[32:35], v[20:23], v[24:27], v[32:35]", None, 6),
    ("v_mfma_f32_32x32x8_f16 v[0:15], v[20:21], v[22:23], v[32:47]", "v_mov_b32 v33, 0", 7, 7),
    (WRITE_VECTOR, MFMA, 2, 2),
    (WRITE_EXEC, MFMA, 4, 4),
    (WRITE_EXEC, WRITE_SCALAR, 4, 4),
    (WRITE_EXEC, DPP, 5, 5),
    (WRITE_VECTOR, DPP, 2, 2),
    (WRITE_VECTOR, "v_permlane32_swap_b32 v20, v21", None, 2),
    (WRITE_VECTOR, "v_readlane_b32 s0, v20, 3", 1, 1),
    (WRITE_SCALAR, "v_add_u32 v1, s4, v1", 2, 2),
    ("v_cmp_eq_u32 vcc, v0, v1", "v_cndmask_b32 v2, v3, v4, vcc", 2, 2),
    (WRITE_SCALAR, "v_readlane_b32 s0, v1, s4", 4, 4),
    ("v_div_scale_f32 v0, vcc, v1, v2, v1", "v_div_fmas_f32 v5, v6, v7, v8", 4, 4),
    (WRITE_SCALAR, "global_load_dword v1, v2, s[4:5]", 5, 5),
    ("v_exp_f32 v47, v0", USE, 1, 1),
    ("v_add_u16_sdwa v47, v0, v1 dst_sel:WORD_1", USE, 1, 1),
    ("v_cvt_pk_fp8_f32 v47, v0, v1 op_sel:[0,0,1]", USE, 1, 1),
    ("global_store_dwordx4 v[4:5], v[20:23], off", WRITE_VECTOR, 2, 2),
    ("s_mov_b32 m0, s0", "global_load_lds_dword v[4:5], off", 1, 1),
]


def apart(first, second, wait_states):
    return program("; ".join([first, *["s_nop 0"] * wait_states, second]))


@pytest.mark.parametrize(("first", "second", "on_gfx942", "on_gfx950"), PAIRS)
def test_a_pair_needs_exactly_its_wait_states(first, second, on_gfx942, on_gfx950):
    for target, needed in (("gfx942", on_gfx942), ("gfx950:xnack-", on_gfx950)):
        if needed:
            assert hazards(apart(first, second, needed), target) == []
            [found] = hazards(apart(first, second, needed - 1), target)
            assert f"after {needed - 1} of {needed} wait states" in found


def test_every_rule_has_a_pair():
    found = " ".join(
        each for first, second, *_ in PAIRS for each in hazards(apart(first, second, 0), "gfx950")
    )
    assert [rule.name for rule in RULES if f"{rule.name} ({rule.source})" not in found] == []


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (MFMA, MFMA),
        (MFMA, "v_mov_b32 v48, v31"),
        (MFMA, "v_accvgpr_read_b32 v0, a32"),
        (MFMA, WRITE_VECTOR),
        ("v_exp_f32 v47, v0", "v_log_f32 v1, v47"),
        ("v_pk_mul_f32 v[46:47], v[0:1], v[2:3] op_sel:[0,1]", USE),
        ("global_store_dwordx2 v[4:5], v[20:21], off", WRITE_VECTOR),
    ],
)
def test_other_pairs_need_none(first, second):
    assert hazards(apart(first, second, 0), "gfx942") == []


def test_an_accumulator_that_is_replaced_whole_no_longer_depends_on_an_earlier_mfma():
    def after(replaced):
        steps = [("6:9", "v[40:43]"), (replaced, "v[44:47]"), ("48:51", "v[4:7]")]
        text = "; ".join(f"v_mfma_f32_16x16x16_f16 v[{d}], v[20:21], v[22:23], {c}" for d, c in steps)
        return hazards(program(text), "gfx942")

    assert after("4:7") == []
    assert len(after("12:15")) == 1
    assert len(after("2:5")) == 2


PATHS = {
    "a branch round the nops": (f"{MFMA}; s_nop %s; s_cbranch_scc1 .Luse; s_nop 15; .Luse: {USE}", 9),
    "the shorter of two branches": (
        f"{MFMA}; s_cbranch_scc1 .Lshort; s_nop 15; s_branch .Luse; .Lshort: s_nop %s; .Luse: {USE}",
        9,
    ),
    "a block that is first reached the long way": (
        f"{MFMA}; s_cbranch_scc1 .Lmeet; s_nop 2; .Lmeet: s_nop %s; s_cbranch_vccz .L; s_nop 0; .L: {USE}",
        8,
    ),
    "round a loop": (f".Lloop: {USE}; s_nop 1; {MFMA}; s_nop %s; s_cbranch_scc1 .Lloop", 9),
}


@pytest.mark.parametrize(("text", "enough"), PATHS.values(), ids=PATHS)
def test_the_shortest_path_counts(text, enough):
    assert hazards(program(text % enough), "gfx942") == []
    [found] = hazards(program(text % (enough - 1)), "gfx942")
    assert "after 10 of 11 wait states" in found


@pytest.mark.parametrize("text", ["v_dot2c_f32_f16 v0, v1, v2", "v_mfma_f32_16x16x4_f32 v[0:3], v4, v5, 0"])
def test_an_instruction_with_other_rules_is_not_passed_over(text):
    [found] = hazards(program(text), "gfx942")
    assert "does not know" in found
