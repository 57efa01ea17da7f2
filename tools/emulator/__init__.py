"""Runs the shipped GPU kernel source on the CPU, lane by lane, and checks every access it makes.

For NVIDIA's targets it can run nvcc's PTX in place of the source.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

from tools import ptx
from tools.emulator import _compiled, _native
from tools.emulator._compiled import buffer_of
from tools.emulator._table_spans import table_spans
from tools.emulator.build import HIP, ISA_MACROS, build, missing_compiler, product_kernels

__all__ = [
    "TARGETS",
    "CheckError",
    "EmulatedDevice",
    "InterpretedDevice",
    "buffer_of",
    "emulate",
    "missing_compiler",
]

TARGETS = tuple(ISA_MACROS)
_COMPUTE_UNITS = {"gfx942": 304, "gfx950": 256, "sm_80": 108, "sm_90a": 132}
_FINDING = "fmha emulator: "
_one_call_at_a_time = threading.Lock()


class CheckError(AssertionError):
    """A finding of memcheck, initcheck, racecheck or synccheck. The op's own errors are RuntimeError."""


class EmulatedDevice:
    """Call it like `torch.ops.fmha.batch_prefill`; the other ops are its methods. Tensors are on the CPU."""

    def __init__(
        self,
        library: Path,
        target: str,
        *,
        checks: bool = True,
        eager: bool = False,
        compute_units: int | None = None,
        count_bank_conflicts: bool = False,
    ) -> None:
        """
        Args:
            checks: Without them, a stray access goes to the real address, where a guard page can see it.
            eager: Asynchronous work completes as early as is legal and not as late, and warps run in reverse.
            compute_units: The size of the device, which decides how keys are split.
            count_bank_conflicts: Adds them to `counts`, slowly.
        """
        self.machine = _native.load(library)
        units = compute_units or _COMPUTE_UNITS[target]
        self._settings = _native.Settings(checks, eager, count_bank_conflicts, units)
        self.counts = _native.Counts()
        self._changes: tuple[Tensor, Tensor, int] | None = None

    def batch_prefill(self, *args: Any, **options: Any) -> tuple[Tensor, Tensor]:
        return self._run("batch_prefill", (), args, options)

    __call__ = batch_prefill

    def batch_prefill_out(self, *args: Any, **options: Any) -> None:
        self._run("batch_prefill_out", ("out", "lse"), args, options)

    def explain(self, *args: Tensor, **options: Any) -> list[str]:
        with _one_call_at_a_time:
            self.machine.begin_call(self._settings, {}, ())
            return self.machine.ops.explain(*args, "", **options).split()

    def append_kv(self, *args: Any, **options: Any) -> None:
        self._run("append_kv", ("k_cache", "v_cache"), args, options)

    def quantize_kv(self, *args: Any, **options: Any) -> None:
        self._run(
            "quantize_kv", ("cache", "descale", "tail", "v_cache", "v_descale", "v_tail"), args, options
        )

    def select_keys(self, *args: Any, **options: Any) -> Tensor:
        return self._run("select_keys", (), args, options)

    def merge_states(self, *args: Any, **options: Any) -> tuple[Tensor, Tensor]:
        return self._run("merge_states", (), args, options)

    @contextmanager
    def changing(self, tensor: Tensor, versions: Sequence[Tensor], seed: int = 0) -> Iterator[None]:
        """In calls made inside, each read of the argument `tensor` finds a value from any of `versions`.

        That is what another thread could do by refilling it, but the same `seed` gives the same run.
        """
        if not tensor.is_contiguous() or any(version.shape != tensor.shape for version in versions):
            raise ValueError("the tensor must be contiguous, and its versions must have its shape")
        self._changes = tensor, torch.stack([version.to(tensor.dtype) for version in versions]), seed
        try:
            yield
        finally:
            self._changes = None

    @contextmanager
    def eagerly(self) -> Iterator[None]:
        """Calls made inside run as they would with `eager`."""
        before, self._settings.eager = self._settings.eager, True
        try:
            yield
        finally:
            self._settings.eager = before

    @contextmanager
    def launching(self, tensors: dict[str, Tensor], writable: tuple[str, ...]) -> Iterator[None]:
        """Kernels launched inside may read `tensors`, and write those named in `writable`."""
        with _one_call_at_a_time:
            self.machine.begin_call(self._settings, tensors, writable)
            self.machine.limit_table_reads(table_spans(tensors))
            if self._changes:
                self.machine.change_between_reads(*self._changes)
            try:
                yield
            except RuntimeError as error:
                if str(error).startswith(_FINDING):
                    raise CheckError(str(error).removeprefix(_FINDING)) from None
                raise
            self.counts = self.machine.counts()

    def _run(
        self, name: str, writable: tuple[str, ...], args: tuple[Any, ...], options: dict[str, Any]
    ) -> Any:
        with _one_call_at_a_time:
            op = getattr(self.machine.ops, name).default
        named = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | options
        with self.launching(
            {key: value for key, value in named.items() if isinstance(value, Tensor)}, writable
        ):
            return op(*args, **options)


class InterpretedDevice(EmulatedDevice):
    """The same binding and planner, whose launches run as the PTX that nvcc makes of `hip`."""

    def __init__(
        self,
        library: Path,
        target: str,
        hip: Path,
        *,
        seed: int = 0,
        eager: bool = False,
        compute_units: int | None = None,
    ) -> None:
        """`seed` decides the order of blocks and warps. With `eager`, copies land at once and not late."""
        super().__init__(library, target, compute_units=compute_units)
        self._new_call = partial(_compiled.InterpretedCall, target, hip, seed=seed, eager=eager)
        self.interpreted_kernels: list[str] = []  # of the last call

    def changing(self, *args: Any, **options: Any) -> NoReturn:
        raise NotImplementedError("only the emulated source can change a tensor between its reads")

    @contextmanager
    def launching(self, tensors: dict[str, Tensor], writable: tuple[str, ...]) -> Iterator[None]:
        call = self._new_call(tensors, writable)
        self.interpreted_kernels = call.kernels
        try:
            with self._settings.interpreting(call), super().launching(tensors, writable):
                yield
        except ptx.Fault as fault:
            raise CheckError(str(fault)) from None


def emulate(
    target: str, *, compiled: bool = False, source: Path = HIP, kernels: str | None = None, **settings: Any
) -> EmulatedDevice:
    """Returns the ops as `target`'s kernels compute them. The first use builds them.

    With `compiled`, nvcc compiles each kernel at its first launch, and its PTX is interpreted. `source` is a
    copy of `hip/` to build in its place. `kernels` limits the build by name, as FMHA_KERNELS does by default.
    `settings` are `EmulatedDevice`'s or, with `compiled`, `InterpretedDevice`'s.
    """
    if target not in (accepted := _compiled.TARGETS if compiled else TARGETS):
        condition = "with compiled=True, " if compiled else ""
        raise ValueError(f"{condition}target must be one of {', '.join(accepted)}, got {target!r}")
    hip = Path(source).resolve()
    library = build(target, product_kernels(target, hip, kernels))
    if compiled:
        return InterpretedDevice(library, target, hip, **settings)
    return EmulatedDevice(library, target, **settings)
