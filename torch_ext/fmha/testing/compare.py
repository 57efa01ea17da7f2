"""The operator's error rule as an assertion."""

import math
from typing import Any

import torch
from torch import Tensor

from .reference import chunks, padding_result, store

_FP32_SLACK = 1e-5


def assert_close(result: Tensor | tuple[Tensor, Tensor | None], /, *args: Tensor, **options: Any) -> None:
    """Raises `AssertionError` unless `result` is what `batch_prefill(*args, **options)` may return.

    `result` is `(out, lse)` or `out` alone. The allowed error against float64 is twice that of plain
    attention with each step rounded to `out`'s dtype, plus one unit in the last place of the largest output.
    """
    out, lse = (result, None) if isinstance(result, Tensor) else result
    dtype = out.dtype

    def rounded(x: Tensor) -> Tensor:
        narrow = x.to(dtype)
        # An overflow would make the bound infinite, so such a value keeps fp32's range instead.
        return torch.where(narrow.isinf(), x.float(), narrow).double()

    expected = padding_result(args[0], args[2])
    out_error = score_error = 0.0
    for chunk in chunks(*args, **options):
        scores, plain_scores = chunk.scores(), chunk.scores(rounded)
        probabilities, exact_lse = chunk.softmax(scores)
        exact_out = probabilities @ chunk.v
        store(expected, chunk.rows, exact_out, exact_lse)
        plain_out = rounded(rounded(chunk.softmax(plain_scores)[0]) @ rounded(chunk.v))
        out_error = max(out_error, _largest(plain_out - exact_out))
        # To first order, an error in a score moves lse by that error times the key's probability.
        drift = (plain_scores - scores).abs_().nan_to_num_(nan=0.0).mul_(probabilities).sum(-1)
        score_error = max(score_error, _largest(drift))

    _compare(
        "out", "row, head, channel", out, expected[0], 2 * out_error + _ulp(_largest(expected[0]), dtype)
    )
    if lse is not None:
        if lse.dtype != torch.float32:
            raise AssertionError(f"lse is {lse.dtype}, not float32")
        allowed = 2 * score_error + _FP32_SLACK * expected[1].abs().clamp(min=1)
        _compare("lse", "head, row", lse, expected[1], allowed)


def _largest(x: Tensor) -> float:
    return float(x.abs().nan_to_num(nan=0.0, posinf=0.0).max()) if x.numel() else 0.0


def _ulp(value: float, dtype: torch.dtype) -> float:
    if dtype == torch.float32:
        return _FP32_SLACK * value
    if value == 0:
        return 0.0
    info = torch.finfo(dtype)
    return info.eps * 2.0 ** math.floor(math.log2(max(value, info.smallest_normal)))


def _compare(name: str, axes: str, actual: Tensor, expected: Tensor, allowed: float | Tensor) -> None:
    if actual.shape != expected.shape:
        raise AssertionError(f"{name} has shape {list(actual.shape)}, not {list(expected.shape)}")
    actual = actual.to(expected.device).double()
    limit = torch.as_tensor(allowed, dtype=torch.float64, device=expected.device).expand_as(expected)
    limit = limit.masked_fill(~expected.isfinite(), 0)
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    error = (actual - expected).abs().nan_to_num(nan=torch.inf, posinf=torch.inf).masked_fill(same, 0)
    wrong = error > limit
    if wrong.any():
        worst = tuple(int(i) for i in torch.unravel_index((error - limit).argmax(), error.shape))
        raise AssertionError(
            f"{name} is wrong in {int(wrong.sum())} of {wrong.numel()} elements. "
            f"The worst is at ({axes}) = {worst}: got {float(actual[worst]):.8g}, "
            f"expected {float(expected[worst]):.8g}, error {float(error[worst]):.3g}, "
            f"allowed {float(limit[worst]):.3g}"
        )
