"""The interpreter gives the right results for kernels from Triton, a compiler that hardware has proved.

So what it takes a descriptor, a swizzle or a fragment to mean does not rest on fmha's own kernels.
"""

import json
import re
from pathlib import Path

import pytest
import torch

from tests.helpers import BF16, E4M3, FP16, ROOT, run_python
from tools import ptx
from tools.emulator import buffer_of

TRITON = ROOT / "build" / "tools" / "triton"
pytestmark = [
    pytest.mark.interpreted,
    pytest.mark.skipif(not TRITON.exists(), reason="needs Triton; see ci/install-tools"),
]

POINTERS = {FP16: "*fp16", BF16: "*bf16", E4M3: "*fp8e4nv"}
# The capability, the dtype, N, the step along k, and whether k is the inner dimension of A and of B. A row of
# 16, 32 or 64 elements gets the swizzle of 32, 64 or 128 bytes.
MATMULS = [
    (80, FP16, 64, 32, True, True),
    (80, BF16, 128, 64, False, False),
    (89, E4M3, 64, 64, True, True),
    (90, FP16, 64, 16, True, True),
    (90, BF16, 128, 32, True, True),
    (90, FP16, 64, 128, True, True),
    (90, BF16, 16, 32, False, False),
    (90, FP16, 32, 32, True, False),
    (90, BF16, 256, 64, False, False),
    (90, E4M3, 64, 128, True, True),
]
ATTENTIONS = [(80, FP16, 64), (80, BF16, 128), (90, FP16, 64), (90, BF16, 128)]


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """The PTX and the bytes of shared memory, for each case."""
    folder = tmp_path_factory.mktemp("triton")
    cases = [
        (
            "matmul",
            cc,
            [POINTERS[t], POINTERS[t], "*fp32", "i32", "i32"],
            dict(N=n, STEP=k, A_BY_K=a, B_BY_K=b),
        )
        for cc, t, n, k, a, b in MATMULS
    ]
    cases += [("attention", cc, [*[POINTERS[t]] * 4, "i32"], dict(D=d)) for cc, t, d in ATTENTIONS]
    (folder / "cases.json").write_text(json.dumps(cases))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(TRITON))
        patch.setenv("TRITON_CACHE_DIR", str(ROOT / "build" / "triton-cache"))
        child = run_python(Path(__file__).with_name("triton_kernels.py"), folder)
    assert child.returncode == 0, child.stderr
    return {
        case: json.loads((folder / f"{i}.json").read_text()) for i, case in enumerate(MATMULS + ATTENTIONS)
    }


def launch(text, shared_bytes, inputs, output, sizes, **settings):
    tensors = [*inputs, output]
    memory = ptx.GlobalMemory([buffer_of(f"argument {i}", x, x is output) for i, x in enumerate(tensors)])
    arguments = [x.data_ptr().to_bytes(8, "little") for x in tensors] + [
        n.to_bytes(4, "little") for n in sizes
    ]
    unused_scratch = [bytes(8)] * 2
    [kernel] = ptx.load_kernels(text)
    blocks = len(output) // 64
    kernel.launch(
        arguments + unused_scratch, memory, blocks=blocks, threads=128, shared_bytes=shared_bytes, **settings
    )


def check_matmul(case, text, shared_bytes, **settings):
    """Of small whole numbers, so that every sum is exact."""
    _, dtype, n, step, a_by_k, b_by_k = case
    a, b = (torch.randint(-3, 4, (rows, 5 * step)).float() for rows in (128, n))
    inputs = [(x if by_k else x.T).contiguous().to(dtype) for x, by_k in ((a, a_by_k), (b, b_by_k))]
    out = torch.full((128, n), torch.nan)
    launch(text, shared_bytes, inputs, out, a.shape, **settings)
    assert torch.equal(out, a @ b.T), "wrong product"


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize("case", MATMULS, ids=str)
def test_matmul(compiled, case, eager):
    text, shared_bytes = compiled[case]
    assert ("wgmma.mma_async" if case[0] == 90 else "mma.sync") in text
    assert "cp.async" in text
    check_matmul(case, text, shared_bytes, eager=eager)


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("case", ATTENTIONS, ids=str)
def test_attention(compiled, case, seed):
    capability, dtype, head_dim = case
    assert ("wgmma.mma_async" if capability == 90 else "mma.sync") in compiled[case][0]
    q, k, v = (torch.randn(rows, head_dim).to(dtype) for rows in (128, 272, 272))
    out = torch.full_like(q, torch.nan)
    launch(*compiled[case], [q, k, v], out, [272], seed=seed)
    expected = (q.double() @ k.double().T / head_dim**0.5).softmax(1) @ v.double()
    # P and the output are each rounded once.
    assert (out - expected).abs().max() <= torch.finfo(dtype).eps * expected.abs().max()


@pytest.mark.parametrize(
    ("pattern", "replacement", "finding"),
    [
        (r"cp.async.wait_group\s+2", "cp.async.wait_group 4", "before the cp.async into it"),
        (r"wait_group.sync.aligned 1", "wait_group.sync.aligned 3", "before the wgmma that reads it"),
        (r"wait_group.sync.aligned 0", "wait_group.sync.aligned 1", "result of a wgmma is used before"),
        (r"wgmma.fence.sync.aligned;", "", "does not start with wgmma.fence"),
        (r"bar.sync\s+0;", "", "shared memory|wrong product"),
        (r", 1, 1, 1, 1;", ", 1, 1, 0, 1;", "wrong product|before the"),
    ],
)
def test_a_damaged_kernel_fails(compiled, pattern, replacement, finding):
    case = (90, BF16, 256, 64, False, False)
    text, shared_bytes = compiled[case]
    damaged, count = re.subn(pattern, replacement, text)
    assert count > 0
    with pytest.raises(AssertionError, match=finding):
        check_matmul(case, damaged, shared_bytes)
