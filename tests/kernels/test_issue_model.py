"""The model of AMD's issue rules, on listings small enough to work out by hand."""

import pytest

from tools.machine_code import Instruction
from tools.report.__main__ import regressions
from tools.report.model.compute_unit import Occupancy, simulate
from tools.report.model.measures import hidden, late, lead
from tools.report.model.operations import Kind, operation_of
from tools.report.model.outside_loop import outside_the_loop
from tools.report.model.typical_round import round_with_list, round_with_rescale, typical_round

MFMA = "v_mfma_f32_32x32x8_bf16;"  # eight slots
ADD, EXP, PACKED = "v_add_f32;", "v_exp_f32;", "v_pk_mul_f32;"
KEYS, PAGE, READ, BARRIER = "global_load_dwordx4;", "global_load_dword;", "ds_read_b128;", "s_barrier;"
ONE_WAVE_TO_A_SIMD = Occupancy(blocks=1, waves=4)


def listing(text):
    """Semicolons end the lines. `name:` labels one, and a branch names its label."""
    lines = [line.strip().rpartition(": ") for line in text.split(";") if line.strip()]
    labels = {label: address for address, (label, _, _) in enumerate(lines) if label}
    parts = (line.partition(" ") for _, _, line in lines)
    return [
        Instruction(address, opcode, operands, labels.get(operands), "cbranch" in opcode)
        for address, (opcode, _, operands) in enumerate(parts)
    ]


def loop(text, target="gfx942"):
    return [operation_of(instruction, target) for instruction in listing(text)]


def use(text, occupancy=ONE_WAVE_TO_A_SIMD, target="gfx942", latency=0):
    return simulate(loop(text, target), target, occupancy, latency).matrix_use


@pytest.mark.parametrize(
    ("opcode", "target", "clocks"),
    [
        ("32x32x8_bf16", "gfx942", 32),
        ("32x32x8_bf16", "gfx950", 32),
        ("16x16x16_f16", "gfx942", 16),
        ("32x32x16_fp8_fp8", "gfx942", 32),
        ("32x32x16_bf16", "gfx950", 32),
        ("16x16x32_bf16", "gfx950", 16),
        ("32x32x64_f8f6f4", "gfx950", 64),
    ],
)
def test_clocks_of_each_mfma(opcode, target, clocks):
    assert 4 * loop(f"v_mfma_f32_{opcode}", target)[0].matrix_slots == clocks


@pytest.mark.parametrize(
    ("text", "expected_use", "expected_hidden"),
    [
        (MFMA + 7 * ADD, 1, 1),
        (MFMA + 15 * ADD, 8 / 16, 7 / 15),
        (MFMA + 2 * EXP, 8 / 9, 7 / 8),
        (MFMA + PACKED + ADD, 8 / 10, 0),
        (2 * MFMA + 14 * ADD, 16 / 23, 1 / 2),
        (2 * (MFMA + 7 * ADD), 1, 1),
    ],
)
def test_an_mfma_hides_seven_slots_of_vector_work(text, expected_use, expected_hidden):
    assert use(text) == pytest.approx(expected_use)
    assert hidden(loop(text)) == pytest.approx(expected_hidden)


def test_gfx950_has_six_such_slots():
    assert use(MFMA + 7 * ADD, target="gfx950") == pytest.approx(8 / 9)


def test_the_older_wave_goes_first_unless_the_other_has_priority():
    """The older one's MFMAs hide the younger one's additions, unless those keep the MFMAs from starting."""
    for priority, slots in ((0, 70 + 160), (1, 140 + 160)):
        phases = f"s_setprio {priority};" + 70 * ADD + "s_setprio 0;" + 10 * MFMA + BARRIER
        assert use(phases, Occupancy(1, 8)) == pytest.approx(160 / slots, abs=0.01)


def test_more_waves_take_in_more_until_the_cu_is_full():
    def intake(blocks):
        stream = loop(KEYS + "s_waitcnt vmcnt(0)")
        return simulate(stream, "gfx942", Occupancy(blocks, 4), latency=800).bytes_per_clock

    assert intake(1) == pytest.approx(4 * 1024 / 820, rel=0.01)
    assert intake(2) == pytest.approx(8 * 1024 / 820, rel=0.01)
    assert intake(16) == pytest.approx(64, rel=0.01)


@pytest.mark.parametrize(
    ("text", "clocks"),
    [
        (KEYS + 3 * MFMA + "s_waitcnt vmcnt(0);" + MFMA, 96),
        (KEYS + 3 * MFMA + "s_waitcnt vmcnt(1);" + MFMA, 224),
        (KEYS + 3 * MFMA + PAGE + "s_waitcnt vmcnt(0)", 96),
        (KEYS + 3 * MFMA + KEYS + "s_waitcnt vmcnt(0)", 0),
    ],
)
def test_lead(text, clocks):
    assert lead(loop(text)) == clocks


@pytest.mark.parametrize(
    ("text", "count"),
    [
        (READ + MFMA + "s_waitcnt lgkmcnt(0);" + 31 * MFMA, 1),
        (READ + 2 * MFMA + "s_waitcnt lgkmcnt(0);" + 30 * MFMA, 0),
        (READ + 2 * MFMA + READ + "s_waitcnt lgkmcnt(1);" + 30 * MFMA, 0),
        (READ + "s_waitcnt lgkmcnt(0);" + BARRIER + 32 * MFMA, 0),
        ("s_load_dword; s_waitcnt lgkmcnt(0);" + 16 * MFMA, 2),
    ],
)
def test_late(text, count):
    assert late(loop(text)) == count


def test_a_round_needs_no_barrier_and_passes_by_the_mask_and_the_outer_loop():
    kernel = f"""outer: {PAGE} inner: s_cbranch_vccz skip; {KEYS} skip: {MFMA} s_cbranch_scc0 seen;
        v_cndmask_b32; seen: {EXP} s_cbranch_scc1 inner; {KEYS} s_cbranch_scc1 outer; s_endpgm"""
    found = [(each.kind, each.slots) for each in typical_round(listing(kernel), "gfx942")]
    falls_through, jumps = (Kind.SCALAR, 1), (Kind.SCALAR, 5)
    assert found == [falls_through, (Kind.GLOBAL, 1), (Kind.MFMA, 1), jumps, (Kind.SLOW_VECTOR, 4), jumps]


def test_a_round_passes_by_a_branch_that_stores():
    kernel = f"""s_nop 0; again: {KEYS} s_cbranch_scc0 usual; {KEYS} global_store_dwordx2;
        usual: {MFMA} s_cbranch_scc1 again; s_endpgm"""
    assert sum(each.kind is Kind.GLOBAL for each in typical_round(listing(kernel), "gfx942")) == 1


def test_a_loop_that_loads_nothing_is_no_main_loop():
    assert typical_round(listing(f"{KEYS} again: {MFMA} s_cbranch_scc1 again; s_endpgm"), "gfx942") == []


def test_a_rescale_is_the_detour_that_multiplies_the_output():
    def products(first, count):
        return "".join(f"v_mul_f32 v{n}, v{n}, v99;" for n in range(first, first + count))

    gemms = "v_mfma_f32_32x32x8_bf16 v[0:15], v90, v91, 0; v_mfma_f32_32x32x8_bf16 v[16:31], v90, v91, 0;"
    kernel = f"""s_nop 0; again: {KEYS} {gemms} s_cbranch_vccz plain; s_cbranch_scc0 uncapped;
        {products(0, 16)} uncapped: s_cbranch_scc0 plain; RESCALE plain: s_cbranch_scc1 again; s_endpgm"""
    found = round_with_rescale(listing(kernel.replace("RESCALE", products(0, 32))), "gfx942")
    assert sum(each.kind is Kind.VECTOR for each in found) == 32
    assert round_with_rescale(listing(kernel.replace("RESCALE", products(40, 32))), "gfx942") == []


def test_a_list_is_the_detour_that_addresses_a_narrow_load():
    kernel = f"""s_nop 0; again: global_load_dwordx4 v[0:3], v[8:9]; {MFMA} s_cbranch_vccz dense; {ADD}
        s_cbranch_scc0 single; {EXP} single: v_lshl_add_u64 ADDRESS, v[6:7], 0, v[6:7];
        dense: global_load_dword v20, v[4:5]; s_cbranch_scc1 again; s_endpgm"""
    kinds = [each.kind for each in round_with_list(listing(kernel.replace("ADDRESS", "v[4:5]")), "gfx942")]
    assert (kinds.count(Kind.VECTOR), kinds.count(Kind.SLOW_VECTOR)) == (2, 0)
    assert round_with_list(listing(kernel.replace("ADDRESS", "v[10:11]")), "gfx942") == []


def test_the_path_outside_the_loop_follows_flags_and_reaches_the_stores():
    kernel = f"""s_mov_b64 s[0:1], -1; s_cbranch_scc0 tested; {EXP} {EXP} {EXP} s_mov_b64 s[0:1], 0;
        tested: s_and_b64 vcc, exec, s[0:1]; s_cbranch_vccz again; {ADD} {ADD}
        again: {KEYS} {MFMA} s_cbranch_scc1 again;
        s_cbranch_scc0 end; global_store_dwordx2; end: s_endpgm"""
    kinds = [each.kind for each in outside_the_loop(listing(kernel), "gfx942")]
    assert [kinds.count(kind) for kind in (Kind.VECTOR, Kind.SLOW_VECTOR, Kind.MFMA, Kind.GLOBAL)] == [
        2,
        0,
        0,
        1,
    ]


def test_the_report_knows_which_way_is_worse():
    better = {"kernel": {"U": 0.8, "hidden": 0.8, "lead": 1024, "late": 0, "intake TB/s": 20}}
    worse = {"kernel": {"U": 0.5, "hidden": 0.3, "lead": 256, "late": 4, "intake TB/s": 8}}
    assert regressions(better, worse) == []
    assert len(regressions(worse, better)) == 5
    assert regressions({"kernel": {"U": 0.8}}, {"kernel": {}}) == ["kernel: U is not in the record"]
