"""The state spaces. Each access is held to its bounds and its alignment."""

import ctypes
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tools.ptx.errors import Fault
from tools.ptx.parser import CONSTANTS_BASE, SHARED_BASE

Array = np.ndarray

_TAG_SHIFT = 48  # a host address has fewer bits


def _require_inside(name: str, offsets: Array, size: int, limit: int) -> None:
    if offsets.min() < 0 or offsets.max() + size > limit:
        stray = offsets[(offsets < 0) | (offsets + size > limit)][0]
        raise Fault(f"an access of {size} bytes at byte {stray} is outside {name}, which has {limit}")


def _require_aligned(addresses: Array, size: int) -> None:
    if np.count_nonzero(addresses % size):
        raise Fault(f"an access of {size} bytes is misaligned")


@dataclass
class Buffer:
    """Host memory that a kernel may reach."""

    name: str
    address: int
    size: int
    writable: bool
    owned: Array | None = None  # which of its bytes, if not all

    def __post_init__(self) -> None:
        self.bytes = np.asarray((ctypes.c_uint8 * self.size).from_address(self.address))

    def indices(self, addresses: Array, size: int, writes: bool) -> Array:
        offsets = addresses - self.address
        _require_inside(self.name, offsets, size, self.size)
        indices = offsets[:, None] + np.arange(size)
        if self.owned is not None and not (owned := self.owned[indices]).all():
            raise Fault(f"byte {indices[~owned][0]} of {self.name} lies between those that may be accessed")
        if writes and not self.writable:
            raise Fault(f"a write goes to {self.name}, which is an input")
        return indices


class GlobalMemory:
    """A pointer carries its buffer's number in its upper bits, so it cannot stray into another buffer."""

    def __init__(self, buffers: Sequence[Buffer]) -> None:
        starts = list(dict.fromkeys(buffer.address for buffer in buffers))
        self._tags = {start: tag for tag, start in enumerate(starts, 1)}
        # Views that start at one address cannot be told apart.
        self._buffers = {tag: [b for b in buffers if b.address == start] for start, tag in self._tags.items()}

    def set_constants(self, constants: bytes) -> None:
        """Those of the module whose kernel runs next."""
        self._constants = np.frombuffer(constants, np.uint8)
        buffer = Buffer("the module's constants", self._constants.ctypes.data, len(constants), writable=False)
        buffer.address = 0  # their addresses are a tag and an offset
        self._buffers[CONSTANTS_BASE >> _TAG_SHIFT] = [buffer]

    def with_tags(self, parameters: bytes) -> bytes:
        """Tags each aligned word that is the address of a buffer."""
        words = np.frombuffer(parameters, np.uint64, len(parameters) // 8).tolist()
        tagged = np.array([word | self._tags.get(word, 0) << _TAG_SHIFT for word in words], np.uint64)
        return tagged.tobytes() + parameters[tagged.nbytes :]

    def read(self, addresses: Array, size: int) -> Array:
        data = np.empty((len(addresses), size), np.uint8)
        for lanes, buffer, indices in self._locate(addresses, size, writes=False):
            data[lanes] = buffer.bytes[indices]
        return data

    def write(self, addresses: Array, data: Array) -> None:
        for lanes, buffer, indices in self._locate(addresses, data.shape[1], writes=True):
            buffer.bytes[indices] = data[lanes]

    def _locate(self, addresses: Array, size: int, writes: bool) -> Iterator[tuple[Array, Buffer, Array]]:
        _require_aligned(addresses, size)
        tags = addresses >> _TAG_SHIFT
        for tag in set(tags.tolist()):
            lanes, fault = tags == tag, Fault("an access goes through a pointer to no argument")
            for buffer in self._buffers.get(tag, ()):
                try:
                    yield lanes, buffer, buffer.indices(addresses[lanes] - (tag << _TAG_SHIFT), size, writes)
                    break
                except Fault as found:
                    fault = found
            else:
                raise fault


class Parameters:
    def __init__(self, data: bytes) -> None:
        self._bytes = np.frombuffer(data, np.uint8)

    def read(self, addresses: Array, size: int) -> Array:
        _require_aligned(addresses, size)
        _require_inside("the parameters", addresses, size, len(self._bytes))
        return self._bytes[addresses[:, None] + np.arange(size)]


class SharedMemory:
    """It starts as NaNs, and knows which bytes asynchronous work is using."""

    def __init__(self, size: int) -> None:
        self._size = size
        padded = size + -size % 16
        self._bytes = np.full(padded, 0xFF, np.uint8)
        self._awaits_copy = np.zeros(padded, bool)
        self._awaits_proxy_fence = np.zeros(padded, bool)
        self._wgmma_readers = np.zeros(padded // 16, int)

    def read(self, addresses: Array, size: int) -> Array:
        return self._bytes.reshape(-1, size)[self._rows(addresses, size)]

    def write(self, addresses: Array, data: Array) -> None:
        size = data.shape[1]
        rows = self._rows_to_write(addresses, size)
        self._bytes.reshape(-1, size)[rows] = data
        self._awaits_proxy_fence.reshape(-1, size)[rows] = True

    def start_copy(self, addresses: Array, size: int) -> None:
        self._awaits_copy.reshape(-1, size)[self._rows_to_write(addresses, size)] = True

    def finish_copy(self, addresses: Array, data: Array) -> None:
        """Triton gives what `cp.async` wrote to `wgmma` without a proxy fence, so none is demanded."""
        size = data.shape[1]
        rows = (addresses - SHARED_BASE) // size
        self._bytes.reshape(-1, size)[rows] = data
        self._awaits_copy.reshape(-1, size)[rows] = self._awaits_proxy_fence.reshape(-1, size)[rows] = False

    def fence_async_proxy(self) -> None:
        self._awaits_proxy_fence[:] = False

    def start_wgmma_read(self, addresses: Array) -> Array:
        """Of 16 bytes at each address."""
        rows = self._rows(addresses, 16)
        if np.count_nonzero(self._awaits_proxy_fence.reshape(-1, 16)[rows]):
            raise Fault("wgmma reads what was stored to shared memory with no proxy fence since")
        self._wgmma_readers[rows] += 1
        return self._bytes.reshape(-1, 16)[rows]

    def finish_wgmma_read(self, addresses: Array) -> None:
        self._wgmma_readers[(addresses - SHARED_BASE) // 16] -= 1

    def _rows(self, addresses: Array, size: int) -> Array:
        _require_aligned(addresses, size)
        _require_inside("shared memory", offsets := addresses - SHARED_BASE, size, self._size)
        if np.count_nonzero(self._awaits_copy.reshape(-1, size)[rows := offsets // size]):
            raise Fault("shared memory is accessed before the cp.async into it has been waited for")
        return rows

    def _rows_to_write(self, addresses: Array, size: int) -> Array:
        rows = self._rows(addresses, size)
        if np.count_nonzero(self._wgmma_readers[rows * size // 16]):
            raise Fault("shared memory is overwritten before the wgmma that reads it has been waited for")
        return rows
