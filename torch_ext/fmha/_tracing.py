"""What torch needs beside the kernels: result shapes for tracing, and a backward pass that raises."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

_FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
_registrations = torch.library.Library("fmha", "FRAGMENT")


def _fake_batch_prefill(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, *_: Any, **__: Any
) -> tuple[Tensor, Tensor]:
    torch._check(q.dim() == 3, lambda: f"fmha: q must have shape [T, Hq, D], got {list(q.shape)}")
    torch._check(3 <= v_cache.dim() <= 5, lambda: f"fmha: v_cache must have rank 3 to 5, got {v_cache.dim()}")
    rows, heads, _head_size = q.shape
    value_size = v_cache.shape[min(v_cache.dim() - 1, 3)]
    out = q.new_empty((rows, heads, value_size), dtype=torch.bfloat16 if q.dtype in _FP8 else q.dtype)
    return out, q.new_empty((heads, rows), dtype=torch.float32)


def _fake_merge_states(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    return outs.new_empty(outs.shape[1:]), lses.new_empty(lses.shape[1:])


def _fake_without_result(*_: Any, **__: Any) -> None:
    return None


def _refuse_gradient(grad: Tensor, like: Tensor) -> Tensor:
    raise RuntimeError("fmha is for inference: its ops have no backward pass")


class _WithoutBackward(torch.autograd.Function):
    """Ties results to their inputs, so that a backward pass raises and never loses a gradient in silence."""

    @staticmethod
    def forward(ctx: Any, run: Callable[[], Any], written: int, *tensors: Tensor) -> Any:
        ctx.inputs = [(tensor.shape, tensor.dtype) if tensor.requires_grad else None for tensor in tensors]
        ctx.mark_dirty(*tensors[:written])
        return run() or tensors[:written]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        # An op, so that torch.compile can trace the backward pass and only running it raises.
        def refuse(shape: torch.Size, dtype: torch.dtype) -> Tensor:
            return torch.ops.fmha._refuse_gradient(grads[0], grads[0].new_empty(shape, dtype=dtype))

        return None, None, *(needed and refuse(*needed) for needed in ctx.inputs)


def _autograd_kernel(op: Any, written: slice, keyset: Any, *args: Any, **options: Any) -> Any:
    def run() -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return op.redispatch(keyset & torch._C._after_autograd_keyset, *args, **options)

    if not (torch.is_grad_enabled() and torch._C._any_requires_grad(*args, **options)):
        return run()
    results = [tensor for tensor in args[written] if tensor is not None]
    inputs = [
        value
        for value in (*args, *options.values())
        if isinstance(value, Tensor)
        and value.requires_grad
        and all(value is not result for result in results)
    ]
    returned = _WithoutBackward.apply(run, len(results), *results, *inputs)
    return None if results else returned


def register() -> None:
    _registrations.define("_refuse_gradient(Tensor grad, Tensor like) -> Tensor")
    _registrations.impl("_refuse_gradient", _refuse_gradient, "CompositeExplicitAutograd")
    fakes: dict[str, Callable[..., Any]] = {
        "batch_prefill": _fake_batch_prefill,
        "batch_prefill_out": _fake_without_result,
        "append_kv": _fake_without_result,
        "merge_states": _fake_merge_states,
        "validate": _fake_without_result,
        "_refuse_gradient": lambda grad, like: torch.empty_like(like),
    }
    for name, fake in fakes.items():
        torch.library.register_fake(f"fmha::{name}", fake, lib=_registrations)

    written_arguments = {
        "batch_prefill": slice(0),
        "batch_prefill_out": slice(5, 7),
        "append_kv": slice(2, 4),
        "merge_states": slice(0),
    }
    for name, written in written_arguments.items():
        kernel = partial(_autograd_kernel, getattr(torch.ops.fmha, name).default, written)
        _registrations.impl(name, kernel, "Autograd", with_keyset=True)
