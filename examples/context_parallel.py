"""Context-parallel prefill: torchrun --standalone --nproc-per-node=2 examples/context_parallel.py"""

import os

import torch
import torch.distributed as dist
from torch import Tensor

import fmha
from fmha.distributed import context_parallel_prefill

Q_LENS, KV_LENS = [128, 16], [4096, 1000]
HEADS, KV_HEADS, HEAD_DIM = 8, 2, 64


def main() -> None:
    on_gpus = torch.cuda.is_available()
    if on_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpus else "gloo")  # on ROCm, "nccl" is RCCL
    rank, ranks = dist.get_rank(), dist.get_world_size()
    device, dtype = ("cuda", torch.bfloat16) if on_gpus else ("cpu", torch.float32)

    # Every rank draws the whole problem so that the result can be checked. An engine would hold only its run.
    torch.manual_seed(0)
    q = torch.randn(sum(Q_LENS), HEADS, HEAD_DIM).to(device, dtype)
    k, v = torch.randn(2, sum(KV_LENS), KV_HEADS, HEAD_DIM).to(device, dtype)
    totals = torch.tensor(KV_LENS, device=device)
    slots = torch.arange(sum(KV_LENS), device=device)  # pages of one token

    def offsets(lens: Tensor) -> Tensor:
        return torch.nn.functional.pad(lens.cumsum(0), (1, 0))

    cu_seqlens_q = offsets(torch.tensor(Q_LENS, device=device))
    starts, stops = totals * rank // ranks, totals * (rank + 1) // ranks
    mine = torch.cat([run[a:b] for run, a, b in zip(slots.split(KV_LENS), starts, stops, strict=True)])
    out, _ = context_parallel_prefill(
        q,
        k[mine],
        v[mine],
        cu_seqlens_q,
        slots[: len(mine)],
        kv_indptr=offsets(stops - starts),
        key_starts=starts,
        total_seqlens_k=totals,
        causal=True,
    )

    if rank == 0:
        whole, _ = fmha.batch_prefill(q, k, v, cu_seqlens_q, slots, kv_indptr=offsets(totals), causal=True)
        print(f"{ranks} ranks on {device}; largest difference from one rank: {(out - whole).abs().max():.1e}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
