"""Kernels for another compiler. Run as a script, this writes their PTX into the folder that it is given."""

import json
import sys
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget


@triton.jit
def matmul(a, b, c, m, k, N: tl.constexpr, STEP: tl.constexpr, A_BY_K: tl.constexpr, B_BY_K: tl.constexpr):
    """A is [m, k] if A_BY_K, and else [k, m]. B is [N, k] if B_BY_K, and else [k, N]."""
    rows, columns = tl.program_id(0) * 64 + tl.arange(0, 64)[:, None], tl.arange(0, N)[None, :]
    sums = tl.zeros((64, N), tl.float32)
    for start in range(0, k, STEP):
        depth = start + tl.arange(0, STEP)
        left = tl.load(a + (rows * k + depth[None, :] if A_BY_K else depth[None, :] * m + rows))
        right = tl.load(b + (columns * k + depth[:, None] if B_BY_K else depth[:, None] * N + columns))
        sums = tl.dot(left, right, sums)
    tl.store(c + rows * N + columns, sums)


@triton.jit
def attention(q, k, v, out, kv_len, D: tl.constexpr):
    rows, channels = tl.program_id(0) * 64 + tl.arange(0, 64)[:, None], tl.arange(0, D)[None, :]
    queries = tl.load(q + rows * D + channels)
    row_max, row_sum = tl.full((64,), -float("inf"), tl.float32), tl.zeros((64,), tl.float32)
    sums = tl.zeros((64, D), tl.float32)
    for start in range(0, kv_len, 64):
        keys = start + tl.arange(0, 64)
        places, live = keys[:, None] * D + channels, keys[:, None] < kv_len
        scores = tl.dot(queries, tl.trans(tl.load(k + places, live, 0.0))) * D**-0.5
        scores = tl.where(keys[None, :] < kv_len, scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        p, rescale = tl.exp(scores - new_max[:, None]), tl.exp(row_max - new_max)
        sums = tl.dot(p.to(queries.dtype), tl.load(v + places, live, 0.0), sums * rescale[:, None])
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(p, 1)
    tl.store(out + rows * D + channels, (sums / row_sum[:, None]).to(queries.dtype))


def main(folder):
    """Its cases.json gives each kernel's name, compute capability, types of arguments and constants."""
    for index, (name, capability, types, constants) in enumerate(
        json.loads((folder / "cases.json").read_text())
    ):
        function = globals()[name]
        signature = dict(zip(function.arg_names, [*types, *["constexpr"] * len(constants)], strict=True))
        aligned = {(i,): [["tt.divisibility", 16]] for i in range(len(types))}
        source = triton.compiler.ASTSource(function, signature, constants, aligned)
        kernel = triton.compile(source, GPUTarget("cuda", capability, 32), dict(num_warps=4, num_stages=3))
        (folder / f"{index}.json").write_text(json.dumps([kernel.asm["ptx"], kernel.metadata.shared]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
