"""In place of SGLang's compiled kernels, which it imports even where it runs plain torch instead.

It does call two norms for Gemma 4, and some bookkeeping for speculation. Most of that has twins in Triton
within SGLang, which run here if TRITON_INTERPRET=1.
"""

import ctypes
import sys
from importlib import import_module

import torch

for _part in ("mamba", "speculative"):
    sys.modules[f"{__name__}.{_part}"] = sys.modules[__name__]


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def kernel(*args, **options):
        raise NotImplementedError(f"sgl_kernel.{name} was called")

    return kernel


def _twins(module):
    return import_module(f"sglang.kernels.ops.speculative.{module}")  # late, since they import this module


def _power_of_two(n):
    return 1 << (n - 1).bit_length()


def assign_req_to_token_pool_cpu(requests, *args):
    twin = import_module("sglang.srt.mem_cache.allocation").assign_req_to_token_pool
    twin[(len(requests),)](requests, *args, _power_of_two(len(requests)))


def assign_extend_cache_locs_cpu(requests, *args):
    twin = _twins("cache_locs").assign_extend_cache_locs
    twin[(len(requests),)](requests, *args, _power_of_two(len(requests)))


def assign_draft_cache_locs_contiguous_cpu(requests, *args):
    _twins("cache_locs").assign_draft_cache_locs_contiguous[(len(requests),)](requests, *args)


def build_tree_kernel_efficient_cpu(*args):
    _twins("spec_tree").sgl_build_tree_kernel_triton(*args)


def verify_tree_greedy_cpu(**args):
    args = {name.replace("retrive", "retrieve"): value for name, value in args.items()}
    _twins("spec_tree").verify_tree_greedy_triton(**args)


def reconstruct_indices_from_tree_mask(*args):
    _twins("reconstruct_tree").reconstruct_indices_from_tree_mask_triton(*args)


def fill_bonus_tokens_cpu(tokens, lens, *args):
    _twins("eagle").fill_bonus_tokens[(len(lens),)](tokens, lens, *args)


def fill_accept_out_cache_loc_cpu(accepted, *args):
    size = accepted.numel()
    _twins("eagle").fill_accept_out_cache_loc[(size,)](accepted, *args, _power_of_two(size))


def copy_all_layer_kv_cache_cpu(addresses, row_sizes, targets, sources):
    for address, size in zip(addresses.tolist(), row_sizes.tolist(), strict=True):
        rows = [ctypes.string_at(address + slot * size, size) for slot in sources.tolist()]
        for slot, row in zip(targets.tolist(), rows, strict=True):
            ctypes.memmove(address + slot * size, row, size)


def _norm_qkv(q, k, v, q_weight, k_weight, *, head_dim, eps, **head_counts):
    for rows, weight in ((q, q_weight), (k, k_weight), (v, None)):
        heads = rows.unflatten(-1, (-1, head_dim))
        heads.copy_(torch.rms_norm(heads, [head_dim], weight, eps))


def _norm_add_scale(rows, weight, residual, scale, eps):
    return (torch.rms_norm(rows, weight.shape, weight, eps) + residual) * scale


torch.ops.sgl_kernel.gemma_qkv_rmsnorm_cpu = _norm_qkv
torch.ops.sgl_kernel.gemma_rmsnorm_residual_scalar_cpu = _norm_add_scale
for _name in (
    *("gemma_dual_rmsnorm_residual_scalar", "gemma4_fused_routing", "gemma_routing_post_topk"),
    *("fused_gdn_gating", "fused_sigmoid_gating_delta_rule_update"),  # imported for any hybrid model
):
    setattr(torch.ops.sgl_kernel, f"{_name}_cpu", __getattr__(_name))
