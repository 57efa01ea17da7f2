"""Small programs with answers from the PTX manual or from torch. None needs a compiler."""

import numpy as np
import pytest
import torch

from tests.helpers import BF16, E4M3, FP16
from tools import ptx
from tools.emulator import buffer_of

# Each thread has three words in %r1 to %r3, and its result is %r0. %rd1 points to its words.
TEMPLATE = """
.extern .shared .align 16 .b8 tile[];
.visible .entry test(.param .u64 given, .param .u64 result)
{
    .reg .pred %p<3>; .reg .b16 %h<3>; .reg .b32 %r<9>; .reg .b64 %rd<5>;
    ld.param.u64 %rd1, [given]; ld.param.u64 %rd0, [result];
    mov.u32 %r8, %tid.x; mad.wide.u32 %rd1, %r8, 16, %rd1; mad.wide.u32 %rd0, %r8, 4, %rd0;
    ld.global.v4.u32 {%r1, %r2, %r3, _}, [%rd1];
    mov.u32 %r7, tile; mad.lo.u32 %r7, %r8, 16, %r7;
    BODY
    st.global.u32 [%rd0], %r0;
    ret;
}
"""


def run(body, *columns, threads=32, **settings):
    given, result = torch.zeros(threads, 4, dtype=torch.int32), torch.zeros(threads, dtype=torch.int32)
    for index, column in enumerate(columns):
        given[:, index] = torch.tensor(np.array(column).astype(np.uint32).view(np.int32))
    memory = ptx.GlobalMemory([buffer_of("given", given, False), buffer_of("result", result, True)])
    [kernel] = ptx.load_kernels(TEMPLATE.replace("BODY", body))
    pointers = [x.data_ptr().to_bytes(8, "little") for x in (given, result)]
    kernel.launch(pointers, memory, blocks=1, threads=threads, shared_bytes=16 * threads, **settings)
    return result.numpy().view(np.uint32).tolist()


def f(value):
    return int(np.float32(value).view(np.uint32))


def predicate(comparison):
    return f"{comparison} %p0, %r1, %r2; selp.u32 %r0, 1, 0, %p0;"


@pytest.mark.parametrize(
    ("body", "inputs", "expected"),
    [
        ("div.s32 %r0, %r1, %r2;", [-7, 2], -3),
        ("rem.s32 %r0, %r1, %r2;", [-7, 2], -1),
        ("div.u32 %r0, %r1, %r2;", [-1, 2], 2**31 - 1),
        ("mul.hi.u32 %r0, %r1, %r2;", [-1, -1], -2),
        ("mul.hi.s32 %r0, %r1, %r2;", [-1, 5], -1),
        ("shl.b32 %r0, %r1, %r2;", [1, 32], 0),
        ("shr.s32 %r0, %r1, %r2;", [-8, 300], -1),
        ("shr.u32 %r0, %r1, %r2;", [-8, 1], 2**31 - 4),
        ("bfe.s32 %r0, %r1, 4, 4;", [0x1A0], -6),
        ("bfe.u32 %r0, %r1, 28, 8;", [-1], 15),
        ("bfi.b32 %r0, %r1, %r2, 8, 4;", [0xFA, 0x12345], 0x12A45),
        ("prmt.b32 %r0, %r1, %r2, %r3;", [0x33221180, 0x77665544, 0x8703], 0xFF778033),
        ("cvt.s32.s8 %r0, %r1;", [0x180], -128),
        ("cvt.s64.s32 %rd2, %r1; mov.b64 {%r4, %r0}, %rd2;", [-5], -1),
        ("cvt.rzi.u32.f32 %r0, %r1;", [f(-3.5)], 0),
        ("cvt.rzi.u32.f32 %r0, %r1;", [f(1e20)], -1),
        ("cvt.rni.f32.f32 %r0, %r1;", [f(2.5)], f(2)),
        ("cvt.sat.f32.f32 %r0, %r1;", [f(np.nan)], 0),
        ("max.f32 %r0, %r1, %r2;", [f(np.nan), f(-1)], f(-1)),
        ("ex2.approx.ftz.f32 %r0, %r1;", [f(-130)], 0),
        ("ex2.approx.f32 %r0, %r1;", [f(-130)], f(2.0**-130)),
        ("fma.rn.f32 %r0, %r1, %r1, %r2;", [f(1 + 2**-12), f(-1 - 2**-11)], f(2**-24)),
        ("fma.rm.f32 %r0, %r1, %r1, %r2;", [f(1), f(-(2**-100))], f(1 - 2**-24)),
        (predicate("setp.ne.f32"), [f(np.nan), 0], 0),
        (predicate("setp.geu.f32"), [f(np.nan), 0], 1),
        (predicate("setp.lt.s32"), [-1, 0], 1),
        (predicate("setp.lt.u32"), [-1, 0], 0),
    ],
)
def test_an_instruction_at_its_edges(body, inputs, expected):
    assert run(body, *inputs) == [expected % 2**32] * 32


@pytest.mark.parametrize(
    ("dtype", "body"),
    [
        (FP16, "cvt.rn.f16x2.f32 %r0, 0f00000000, %r1;"),
        (BF16, "cvt.rn.bf16x2.f32 %r0, 0f00000000, %r1;"),
        (E4M3, "cvt.rn.satfinite.e4m3x2.f32 %h0, 0f00000000, %r1; cvt.u32.u16 %r0, %h0;"),
    ],
)
def test_rounding_equals_torchs(dtype, body):
    ties = torch.arange(-256, 256) * torch.finfo(dtype).eps / 2 + 1
    values = torch.cat([ties, torch.randn(512) * 2.0 ** torch.randint(-26, 12, (512,))])
    expected = (values.clamp(-448, 448) if dtype == E4M3 else values).to(dtype)
    bits = expected.view(torch.uint8 if dtype == E4M3 else torch.uint16)
    assert run(body, values.view(torch.int32).tolist(), threads=1024) == bits.tolist()


def test_lanes_that_diverge_meet_again_at_a_shuffle():
    """Lane l goes round a loop l times, and odd lanes then take a detour that lies after the shuffle."""
    body = """
        mov.u32 %r4, 0; mov.u32 %r5, 0;
        loop: setp.ge.u32 %p0, %r5, %r8; @%p0 bra done; add.u32 %r4, %r4, 10; add.u32 %r5, %r5, 1; bra loop;
        done: and.b32 %r5, %r8, 1; setp.eq.u32 %p0, %r5, 0; @!%p0 bra detour;
        meet: shfl.sync.bfly.b32 %r0, %r4, 1, 31, -1; bra end;
        detour: add.u32 %r4, %r4, 1; bra meet;
        end:
    """
    assert run(body) == [(lane ^ 1) * 10 + (lane ^ 1) % 2 for lane in range(32)]


def test_a_shuffle_stays_within_its_segment():
    assert run("shfl.sync.idx.b32 %r0, %r8, 11, 0x181F, -1;") == [lane // 8 * 8 + 3 for lane in range(32)]


EXCHANGE = "st.shared.u32 [%r7], %r8; BARRIER xor.b32 %r7, %r7, 512; ld.shared.u32 %r0, [%r7];"


@pytest.mark.parametrize("seed", range(3))
def test_warps_run_far_enough_apart_to_miss_a_barrier(seed):
    expected = [thread ^ 32 for thread in range(64)]
    assert run(EXCHANGE.replace("BARRIER", "bar.sync 0;"), threads=64, seed=seed) == expected
    assert run(EXCHANGE.replace("BARRIER", ""), threads=64, seed=seed) != expected


COPY = "cp.async.cg.shared.global [%r7], [%rd1], 16, 16; cp.async.commit_group;"


def test_a_copy_lands_at_its_wait_or_if_eager_at_once():
    read = "ld.shared.u32 %r0, [%r7];"
    assert run(f"{COPY} cp.async.wait_group 0; {read}", 7) == run(f"{COPY} {read}", 7, eager=True) == [7] * 32


@pytest.mark.parametrize(
    ("body", "finding"),
    [
        (f"{COPY} cp.async.wait_group 1; ld.shared.u32 %r0, [%r7];", "before the cp.async into it"),
        ("ld.global.u32 %r0, [%rd1+16];", "at byte 512 is outside given"),
        ("ld.global.u32 %r0, [%rd1+-4];", "at byte -4 is outside given"),
        ("ld.global.u32 %r0, [%rd1+2];", "misaligned"),
        ("ld.global.u32 %r0, [%rd2+1];", "pointer to no argument"),
        ("st.global.u32 [%rd1], 0;", "given, which is an input"),
        ("ld.shared.u32 %r0, [%r7+16];", "outside shared memory"),
        ("bar.sync 1, 64;", "deadlock"),
        ("mbarrier.arrive.shared.b64 _, [tile];", "before it has been initialised"),
        ("setp.eq.u32 %p0, %r8, 0; @%p0 bar.warp.sync -1;", "only part of a warp"),
        ("setp.eq.u32 %p0, %r8, 0; @%p0 bra a; bar.sync 0; a: bar.sync 1;", "different collective"),
    ],
)
def test_what_the_manual_leaves_undefined_is_a_fault(body, finding):
    with pytest.raises(ptx.Fault, match=f"{finding}.*; in test, block 0, warp 0, at `"):
        run(body)


def test_the_gaps_of_a_view_are_outside_it():
    view = torch.zeros(4, 4, dtype=torch.int32)[:, :3]
    with pytest.raises(ptx.Fault, match="byte 12 of view lies between"):
        buffer_of("view", view, False).indices(np.array([view.data_ptr() + 12]), 4, writes=False)


@pytest.mark.parametrize(
    "body",
    [
        "popc.b32 %r0, %r1;",
        "add.sat.s32 %r0, %r1, %r2;",
        "add.rz.f32 %r0, %r1, %r2;",
        "mov.u32 %r0, %clock;",
        "setp.lt.s32 %p0|%p1, %r1, %r2;",
        "ld.u32 %r0, [%rd1];",
        ".local .b8 stack[8];",
    ],
)
def test_what_it_does_not_know_is_an_error_even_if_it_is_never_reached(body):
    with pytest.raises(ptx.UnknownPtx, match="does not know"):
        run(f"ret; {body}")
