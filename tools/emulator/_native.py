"""The C interface of an emulator library."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import c_bool, c_char_p, c_int32, c_int64, c_void_p
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

_Interpreter = ctypes.CFUNCTYPE(
    c_bool, c_char_p, *[c_int32] * 4, c_void_p, c_int32, ctypes.POINTER(c_int64 * 2), c_int32
)


class Launch(NamedTuple):
    kernel: str  # its class
    first_block: int
    blocks: int
    threads: int
    shared_bytes: int
    arguments: bytes
    allocations: list[tuple[int, int]]  # the address and the size of each


class Settings(ctypes.Structure):
    _fields_ = (
        ("checks", c_bool),
        ("eager", c_bool),
        ("count_bank_conflicts", c_bool),
        ("compute_units", c_int32),
        ("interpreter", _Interpreter),
    )

    @contextmanager
    def interpreting(self, run: Callable[[Launch], None]) -> Iterator[None]:
        """Sends launches to `run`. What that raises cannot pass through C++, so it is raised again here."""
        failures: list[BaseException] = []

        def interpret(kernel: bytes, *given: Any) -> bool:
            *grid, arguments, size, allocations, count = given
            fields: Any = (*grid, ctypes.string_at(arguments, size), list(map(tuple, allocations[:count])))
            try:
                run(Launch(kernel.decode(), *fields))
            except BaseException as failure:
                failures.append(failure)
            return not failures

        self.interpreter = _Interpreter(interpret)
        try:
            yield
        except RuntimeError as error:
            raise (failures or [error])[0] from None
        finally:
            self.interpreter = _Interpreter()


class Counts(ctypes.Structure):
    """What the last call did. Cache bytes are counted only while checks are on."""

    _fields_ = (
        ("multiply_adds", c_int64),
        ("cache_bytes", c_int64),
        ("most_block_cache_bytes", c_int64),
        ("operand_reads", c_int64),
        ("bank_conflicts", c_int64),
        ("bytes_left_in_flight", c_int64),
    )


def _int64_array(values: list[int]) -> ctypes.Array[c_int64]:
    return (c_int64 * len(values))(*values)


class Machine:
    """One loaded library. It runs one call at a time."""

    def __init__(self, path: Path) -> None:
        self.library = ctypes.CDLL(str(path))
        self._namespace = f"emulated_{path.stem}"

    @cached_property
    def ops(self) -> Any:
        self.library.register_ops(c_char_p(self._namespace.encode()))
        return getattr(torch.ops, self._namespace)

    def begin_call(self, settings: Settings, tensors: dict[str, Tensor], writable: tuple[str, ...]) -> None:
        self.library.begin_call(ctypes.byref(settings))
        for name, tensor in tensors.items():
            size = tensor.element_size()
            pairs = zip(tensor.shape, tensor.stride(), strict=True)
            dimensions = _int64_array([value for count, stride in pairs for value in (count, stride * size)])
            base = c_void_p(tensor.data_ptr())
            self.library.add_argument(
                name.encode(), base, size, dimensions, tensor.dim(), c_bool(name in writable)
            )

    def limit_table_reads(self, spans: list[tuple[int, int]]) -> None:
        self.library.limit_table_reads(
            _int64_array([end for span in spans for end in span]), c_int64(len(spans))
        )

    def change_between_reads(self, tensor: Tensor, versions: Tensor, seed: int) -> None:
        self.library.change_between_reads(
            c_void_p(tensor.data_ptr()), c_void_p(versions.data_ptr()), len(versions), seed
        )

    def counts(self) -> Counts:
        counts = Counts()
        self.library.read_counts(ctypes.byref(counts))
        return counts


load = cache(Machine)
