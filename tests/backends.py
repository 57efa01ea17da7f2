"""One interface over the CPU kernel, the emulated GPU targets and a real GPU.

Tests build CPU tensors and get CPU tensors back, so one case serves every back end.
"""

import re
from dataclasses import dataclass

import pytest
import torch

import fmha
from fmha.testing import assert_close, assert_selected
from fmha.testing.batch import move
from tools import emulator
from tools.registry import every_config

EMULATED = tuple(emulator.TARGETS)


def needs_gpu(count=1):
    """The marks of a test that runs on real GPUs."""
    missing = torch.cuda.device_count() < count
    return [pytest.mark.gpu, pytest.mark.skipif(missing, reason=f"needs {count} GPU(s)")]


REAL_GPU = pytest.param("gpu", marks=needs_gpu())
GPU_LIKE = (*EMULATED, REAL_GPU)
ALL = ("cpu", *GPU_LIKE)


_KERNEL_KINDS = {
    "decode": r"\d_decode_",
    "short prefill": r"_prefill_m64_(fn|fnuz)?_?d(64|128|256)",
    "long prefill": r"_prefill_m(256|128)_|_wgmma_(fn_)?d(64|128|192|256)",
    "wide heads": r"gfx\d+_mla_(fn|fnuz)?_?d|_prefill_m64_\w*d512|_wgmma_\w*d(512|576)",
    "generic": "_generic_",
}
# Packed rows that take a plain call to each of its kernels, on every target.
ROWS_FOR_KERNEL = {"decode": 3, "short prefill": 20, "long prefill": 130}


def kinds(*names):
    """Runs a test with each of these as its `kind` of kernel; by default with those of a plain call."""
    repeats = {name: [pytest.mark.no_wgmma] * (name != "long prefill") for name in names or ROWS_FOR_KERNEL}
    return pytest.mark.parametrize(
        "kind", [pytest.param(name, marks=marks) for name, marks in repeats.items()]
    )


def on(*names):
    """Runs a test on these back ends only: `@on("cpu")`, `@on(*GPU_LIKE)`."""
    return pytest.mark.parametrize("backend", names, indirect=True)


@dataclass(frozen=True)
class Backend:
    name: str
    ops: object  # `fmha` itself, or an emulated target
    device: str = "cpu"

    @classmethod
    def named(cls, name, **emulator_options):
        if name not in EMULATED:
            return cls(name, fmha, "cuda" if name == "gpu" else "cpu")
        if reason := emulator.missing_compiler():
            pytest.skip(reason)
        return cls(name, emulator.emulate(name, **emulator_options))

    @property
    def emulated(self):
        return self.name in EMULATED

    @property
    def gpu_like(self):
        """Whether bad metadata gives NaN rows, where the CPU kernel raises."""
        return self.name != "cpu"

    @property
    def native_fp8(self):
        """The FP8 format that its instructions take."""
        target = torch.cuda.get_device_properties().gcnArchName if self.name == "gpu" else self.name
        return torch.float8_e4m3fnuz if "gfx942" in target else torch.float8_e4m3fn

    def kernels_of(self, batch):
        """The attention kernels that it would launch, with the one for the longest requests first."""
        batch = batch.to(self.device)
        names = self.ops.explain(*batch.args, **batch.options)
        return [name for name in reversed(names) if name not in ("plan_work", "combine_splits")]

    def expect_kernel(self, kind, batch):
        """Returns `batch`, once it is sure that its longest request gets a kernel of that kind on a GPU."""
        if self.gpu_like:
            kv_heads = batch.k_cache.shape[2 if batch.k_cache.dim() == 4 else 1]
            rows = int(batch.cu_seqlens_q.diff().max()) * batch.q.shape[1] // kv_heads
            names = self.kernels_of(batch)
            takers = [c.name for c in every_config() if c.name in names and c.min_rows <= rows <= c.max_rows]
            name = (takers or names)[0]  # without splits, the kernel for long requests takes short ones too
            assert re.search(_KERNEL_KINDS[kind], name), (
                f"this is meant for the {kind} kernel, but gets {name}"
            )
        return batch

    def batch_prefill(self, *args, **options):
        return self._call(self.ops.batch_prefill, args, options)

    def batch_prefill_out(self, *args, **options):
        return self._call(self.ops.batch_prefill_out, args, options, written=(5, 6))

    def append_kv(self, *args, **options):
        return self._call(self.ops.append_kv, args, options, written=(2, 3))

    def quantize_kv(self, *args, **options):
        written = 1, 2, "tail", "v_cache", "v_descale", "v_tail"
        return self._call(self.ops.quantize_kv, args, options, written=written)

    def select_keys(self, *args, **options):
        return self._call(self.ops.select_keys, args, options)

    def merge_states(self, *args):
        return self._call(self.ops.merge_states, args, {})

    def run(self, batch, **changes):
        """`(out, lse)` for a `fmha.testing.Batch`, with any tensors or options changed."""
        batch = batch.replace(**changes)
        return self.batch_prefill(*batch.args, **batch.options)

    def check(self, batch, **changes):
        """`run`, held to the reference."""
        batch = batch.replace(**changes)
        result = self.run(batch)
        assert_close(result, *batch.args, **batch.options)
        return result

    def check_selection(self, selection, **changes):
        """`select_keys` for a `fmha.testing.Selection`, held to the reference."""
        selection = selection.replace(**changes)
        result = self.select_keys(*selection.args, **selection.options)
        assert_selected(result, *selection.args, **selection.options)
        return result

    def _call(self, op, args, options, written=()):
        if self.device == "cpu":
            return op(*args, **options)
        given = dict(enumerate(args)) | options
        moved = dict(zip(given, move(given.values(), self.device), strict=True))
        result = op(*(moved[i] for i in range(len(args))), **{name: moved[name] for name in options})
        for key in written:
            if moved.get(key) is not given.get(key):
                # The whole storage comes back, so that a write between a view's elements shows.
                given[key].untyped_storage().copy_(moved[key].untyped_storage())
        if isinstance(result, torch.Tensor):
            return result.cpu()
        return None if result is None else tuple(x.cpu() for x in result)
