"""What the readers return."""

from dataclasses import dataclass, field

UNKNOWN_TARGET = "unknown"
UNREAD = "unread"  # the kind of a part that may hold GPU code: it has no image, and its warning says why


@dataclass(frozen=True)
class Kernel:
    """One entry point. A figure is None where the format does not record it."""

    name: str
    registers: int | None = None  # per thread; on AMD, vector and accumulator registers together
    scalar_registers: int | None = None
    shared_bytes: int | None = None  # static only: a launch may add more
    scratch_bytes: int | None = None  # per thread: spills, local arrays and call frames
    spills: int | None = None  # AMD: spilled vector registers; NVIDIA: spill and refill instructions
    scalar_spills: int | None = None


@dataclass(frozen=True)
class CodeObject:
    """One image for one target."""

    target: str  # "sm_100f", "gfx942:xnack-"
    kind: str  # "cubin", "ptx", "hsaco", "ltoir", "bitcode", "spirv", "unknown", "unknown-<number>" or UNREAD
    image: bytes = field(repr=False)  # decompressed
    kernels: tuple[Kernel, ...] = ()
    container: str | None = None  # "fatbin", "bundle" or "offload-binary"
    compression: str | None = None  # "zstd", "lz4" or "zlib"
    warnings: tuple[str, ...] = ()
    member: str | None = None  # of an archive


@dataclass(frozen=True)
class Entry:
    """An image and what its container claims about it, before the image itself is read."""

    payload: memoryview
    target: str | None = None
    kind: str | None = None
    container: str | None = None
    compression: str | None = None
    scrambled: bool = False
    why_unread: str | None = None
