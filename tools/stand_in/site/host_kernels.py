"""Replaces each of torch's own CUDA kernels by its CPU kernel, working in the stand-in's device memory.

The emulator has only fmha's kernels, but a rehearsal of `ci/gpu` also makes inputs, references and peers'
results on the GPU. Each of these ops waits for its stream, and a graph does not record it.
"""

import ctypes
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._pytree import tree_leaves, tree_map

_LAUNCH_NO_KERNEL = ("empty", "set_", "resize_", "record_stream", "is_set_to", "_local_scalar_dense")
_overrides = torch.library.Library("aten", "IMPL")


def _on_host(value: Any) -> Any:
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if isinstance(value, torch.Generator):
        value.set_offset(value.get_offset() + 4)
        return torch.Generator().manual_seed(hash((value.initial_seed(), value.get_offset())))
    if not isinstance(value, Tensor) or not value.is_cuda:
        return value
    if value.numel() == 0:  # an output that the op may resize
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="cpu")
    storage = value.untyped_storage()
    same = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device("cpu"), len(storage)
    )
    view = torch.empty(0, dtype=value.dtype, device="cpu")
    return view.set_(same, value.storage_offset(), value.shape, value.stride())


def _run_on_host(op: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    given = tree_leaves((args, options))
    places = (value.device if isinstance(value, Tensor) else value for value in given)
    device = next(place for place in places if isinstance(place, torch.device) and place.type == "cuda")

    def on_device(result: Any) -> Any:
        if not isinstance(result, Tensor):
            return result
        if (original := originals.get(id(result))) is None:
            original = torch.empty_like(result, device=device)
        elif original.shape == result.shape:
            return original
        _on_host(original.resize_(result.shape)).copy_(result)
        return original

    with torch.cuda.device(device):
        if not torch.cuda.is_current_stream_capturing():
            torch.cuda.current_stream().synchronize()
        host_args, host_options = tree_map(_on_host, (args, options))
        originals = dict(zip(map(id, tree_leaves((host_args, host_options))), given, strict=True))
        return tree_map(on_device, op(*host_args, **host_options))


def _copy(native: Any, keys: Any, destination: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """A dense copy of bytes stays with the runtime, and so in its stream."""
    alike = destination.dtype == source.dtype and destination.shape == source.shape
    if alike and destination.is_contiguous() and source.is_contiguous():
        return native.call_boxed(keys, destination, source, non_blocking)
    return _run_on_host(torch.ops.aten.copy_.default, destination, source)


def _cudnn_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    _: bool,
    dropout: float = 0,
    causal: bool = False,
    debug: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    with sdpa_kernel(SDPBackend.MATH):
        out = scaled_dot_product_attention(q, k, v, bias, dropout, causal, scale=scale, enable_gqa=True)
    return out, None, None, None, q.shape[2], k.shape[2], None, None, None


def _flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_starts: Tensor,
    k_starts: Tensor,
    _q: int,
    _k: int,
    dropout: float,
    causal: bool,
    debug: bool,
) -> tuple[Any, ...]:
    outs = []
    for rows, keys in zip(pairwise(q_starts.tolist()), pairwise(k_starts.tolist()), strict=True):
        own_q, own_k, own_v = (
            x[slice(*span)].transpose(0, 1) for x, span in ((q, rows), (k, keys), (v, keys))
        )
        visible = torch.ones(own_q.shape[1], own_k.shape[1], dtype=torch.bool)
        mask = visible.tril(own_k.shape[1] - own_q.shape[1]) if causal else None
        outs.append(scaled_dot_product_attention(own_q, own_k, own_v, mask, dropout, enable_gqa=True))
    return torch.cat(outs, dim=1).transpose(0, 1), None, None, None, None


_WITHOUT_A_CPU_KERNEL: dict[str, Callable[..., Any]] = {
    "_scaled_dot_product_cudnn_attention": _cudnn_attention,
    "_flash_attention_forward": _flash_attention,
}


def register() -> None:
    ctypes.CDLL("libcuda.so.1").stand_in_open_device_memory()
    for qualified in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
        namespace, _, name = qualified.partition("::")
        name, _, overload = name.partition(".")
        if namespace != "aten" or name.startswith(_LAUNCH_NO_KERNEL):
            continue
        # The overload is chosen again, since a number that torch has wrapped as a tensor arrives as a number.
        overloads = getattr(torch.ops.aten, name)
        if not (op := getattr(overloads, overload or "default")).is_view:
            _overrides.impl(op, partial(_run_on_host, _WITHOUT_A_CPU_KERNEL.get(name, overloads)), "CUDA")
    native_copy = torch.library.get_kernel("aten::copy_", "CUDA")
    _overrides.impl("copy_", partial(_copy, native_copy), "CUDA", with_keyset=True)
