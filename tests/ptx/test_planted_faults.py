"""The emulator replaces hip/isa, so only interpreting the PTX can find a fault there."""

import shutil

import pytest

from fmha.testing import make_batch
from tests.helpers import BF16
from tools.emulator.build import HIP

pytestmark = pytest.mark.interpreted

WGMMA = ("sm_90a", "sm90a_wgmma_d64_bf16")
DECODE = ("sm_80", "sm80_decode_d64_bf16")
LONG_PREFILL = ("sm_80", "sm80_prefill_m128_d64_bf16")
WRONG = "out is wrong in"
# A wrong descriptor may also reach another stage, which is then caught first.
MISREAD = f"{WRONG}|shared memory is (accessed|overwritten) before"


def fault(kernel, file, old, new, finding, *, name, slow=False):
    return pytest.param(*kernel, file, old, new, finding, id=name, marks=[pytest.mark.slow] * slow)


FAULTS = [
    fault(
        WGMMA,
        "isa/hopper.h",
        'wait_group.sync.aligned %0;" ::"n"(kPending)',
        'wait_group.sync.aligned %0;" ::"n"(kPending + 1)',
        "result of a wgmma is used before it has been waited for",
        name="a weaker wait for wgmma",
    ),
    fault(
        DECODE,
        "isa/nvidia.h",
        'cp.async.wait_group %0;" ::"n"(kPending)',
        'cp.async.wait_group %0;" ::"n"(kPending + 1)',
        "before the cp.async into it has been waited for",
        name="a weaker wait for copies",
    ),
    fault(
        WGMMA,
        "isa/hopper.h",
        '"l"(a), "l"(b), "n"',
        '"l"(a), "l"(b ^ 3ull << 62), "n"',
        WRONG,
        name="another swizzle in K's descriptor",
    ),
    fault(
        WGMMA,
        "isa/hopper.h",
        '"l"(a), "l"(b), "n"',
        '"l"(a ^ 1ull << 37), "l"(b), "n"',
        MISREAD,
        name="one bit of the stride in Q's descriptor",
        slow=True,
    ),
    fault(
        WGMMA,
        "isa/hopper.h",
        "%36, 1, 1, 1, 1",
        "%36, 1, 1, 1, 0",
        MISREAD,
        name="V not transposed",
        slow=True,
    ),
    fault(
        WGMMA,
        "isa/hopper.h",
        "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0]",
        "mbarrier.arrive.shared::cta.b64 _, [%0]",
        "before the cp.async into it has been waited for",
        name="an arrival that does not wait for the copies",
        slow=True,
    ),
    fault(
        LONG_PREFILL,
        "isa/nvidia.h",
        "wanted ? 16 : 0",
        "16",
        f"outside|pointer to no argument|{WRONG}",
        name="a copy that is not wanted",
        slow=True,
    ),
    fault(
        DECODE,
        "core/paged_kv.h",
        "smaller(wanted, max_page_table_idx.value())",
        "wanted",
        "is outside page_table",
        name="a page table without its bound",
        slow=True,
    ),
]


@pytest.mark.parametrize(("target", "kernel", "file", "old", "new", "finding"), FAULTS)
def test_a_fault_is_found(interpreted, tmp_path, target, kernel, file, old, new, finding):
    hip = shutil.copytree(HIP, tmp_path / "hip")
    text = (hip / file).read_text()
    assert text.count(old) == 1
    (hip / file).write_text(text.replace(old, new))

    rows = 1 if "decode" in kernel else 70
    # A head size below the kernel's leaves channels that a copy must fill with zeros.
    batch = make_batch([rows], [300], heads=1, head_dim=40, dtype=BF16, causal=True, num_splits=1)
    settings = dict(kernels="d64_bf16", compute_units=1)
    sound = interpreted(target, **settings)
    sound.check(batch)
    assert kernel in sound.ops.interpreted_kernels
    with pytest.raises(AssertionError, match=finding):
        interpreted(target, source=hip, **settings).check(batch)
