"""The probes of the instructions that only decode and FP8 use. torch's own dtypes say what a byte means."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch.testing import assert_close

from tools.probes import layouts

if TYPE_CHECKING:
    from tools.probes import Probe

_NAMES = (
    "bytes",
    "address",
    "from_fp8",
    "small_f16",
    "small_bf16",
    "copy_groups",
)
NUMBERS = {name: 100 + index for index, name in enumerate(_NAMES)}
_assert_equal = partial(assert_close, rtol=0, atol=0, check_dtype=False, equal_nan=True)


def _bytes(probe: "Probe") -> None:
    probe.words.view(torch.uint8)[:, :8] = values = probe.integers(0, 256, len(probe.lane), 8)
    _assert_equal(probe.run(torch.uint8)[:, :4], values[:, [6, 1, 4, 3]])


def _address(probe: "Probe") -> None:
    words, sources = probe.integers(0, 256, len(probe.lane)), probe.integers(0, probe.lanes, len(probe.lane))
    probe.words[:, 0], probe.words[:, 1] = words * 4, sources
    _assert_equal(probe.run()[:, 0], probe.image.view(torch.int32)[words[probe.wave_start + sources]])


def _from_fp8(probe: "Probe") -> None:
    """Every byte, beside like and unlike neighbours, in every FP8 format and to both types."""
    every = torch.arange(256, dtype=torch.uint8)
    given = torch.cat([every.view(64, 4), every.view(4, 64).T.roll(1, 1)])
    probe.words.view(torch.uint8)[:, :4] = given
    output = probe.run(torch.int16)
    for i, fp8 in enumerate((torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2)):
        for j, dtype in enumerate((torch.float16, torch.bfloat16)):
            _assert_equal(output.view(dtype)[:, 8 * i + 4 * j :][:, :4].float(), given.view(fp8).float())


def _small_product(probe: "Probe", dtype: torch.dtype) -> None:
    depth = 16 if probe.target == "gfx942" else 32
    a, b = probe.integers(-8, 9, 16, depth), probe.integers(-8, 9, 16, depth)
    held = layouts.mfma_operand(probe.lane[:, None], torch.arange(depth // 4), depth, side=16)
    elements = probe.words.view(dtype)
    elements[:, : depth // 4], elements[:, 8 : 8 + depth // 4] = a[held], b[held]
    expected = (a @ b.T)[layouts.mfma_result(probe.lane[:, None], torch.arange(4), side=16)]
    _assert_equal(probe.run(torch.float32)[:, :4], expected)


def _copy_groups(probe: "Probe") -> None:
    chunks = probe.integers(0, 256, len(probe.lane), 2)
    probe.words[:, :2] = chunks * 16
    _assert_equal(probe.run(torch.float16)[:, :16], probe.image.view(-1, 8)[chunks].flatten(1))


_EVERYWHERE: dict[str, Callable[["Probe"], None]] = {
    "bytes": _bytes,
    "address": _address,
    "from_fp8": _from_fp8,
}
AMD = _EVERYWHERE | {
    "small_f16": partial(_small_product, dtype=torch.float16),
    "small_bf16": partial(_small_product, dtype=torch.bfloat16),
}
NVIDIA = _EVERYWHERE | {"copy_groups": _copy_groups}
