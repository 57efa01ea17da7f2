"""Compiles kernel source for the host, with the emulator's `isa/` in place of the real one."""

import hashlib
import os
import shlex
import shutil
import subprocess
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from filelock import FileLock

from tools import registry
from tools.toolchain import ROOT
from torch_ext.build_support.flags import STABLE_ABI

EMULATOR = Path(__file__).resolve().parent
HIP = ROOT / "hip"
BINDING = ROOT / "torch_ext" / "csrc"
TORCH = Path(torch.__file__).parent
CACHE = Path(os.environ.get("FMHA_EMULATOR_CACHE", ROOT / "build" / "emulator"))

ISA_MACROS = {
    "gfx942": ("FMHA_ISA_AMD",),
    "gfx950": ("FMHA_ISA_AMD", "FMHA_ISA_GFX950"),
    "sm_80": ("FMHA_ISA_NVIDIA",),
    "sm_90a": ("FMHA_ISA_NVIDIA", "FMHA_ISA_SM90A"),
}
_FLAGS = (
    "-std=c++17",
    "-O2",
    "-march=native",
    "-fPIC",
    "-fvisibility=hidden",
    "-Wno-psabi",
    f"-I{EMULATOR}",
    "-I.",
)
_STANDARD_HEADERS = ("algorithm", "array", "cmath", "functional", "optional", "stdexcept", "string", "vector")
_TORCH_FLAGS = ("-O1", f"-I{BINDING}", f"-I{TORCH / 'include'}", STABLE_ABI)


class BuildError(RuntimeError):
    pass


@dataclass(frozen=True)
class Unit:
    """A source file, and the copy of `hip/` that it is compiled in."""

    path: Path
    hip: Path = HIP
    flags: tuple[str, ...] = ()
    target: str | None = None  # to compile it for, if not its library's


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX", "c++"))


def missing_compiler() -> str | None:
    return (
        None
        if shutil.which(compiler()[0])
        else f"the emulator needs a C++ compiler: {compiler()[0]} is missing"
    )


def target_flags(target: str) -> tuple[str, ...]:
    macros = [*ISA_MACROS[target], f"EMULATED_TARGET={target}", f'FMHA_BUILT_TARGETS="{target}"']
    return tuple(f"-D{macro}" for macro in macros)


def run_compiler(arguments: Sequence[str | Path], folder: Path = HIP) -> bytes:
    result = subprocess.run([*compiler(), *_FLAGS, *arguments], cwd=folder, capture_output=True)
    if result.returncode != 0:
        raise BuildError(result.stderr.decode(errors="replace"))
    return result.stdout


@cache
def _toolchain() -> bytes:
    """Changes with the compiler and the processor."""
    return run_compiler(["-xc++", "-E", "-dM", os.devnull]) + repr(_FLAGS).encode()


def cached_file(name: str, key: bytes, suffix: str, make: Callable[[Path], object]) -> Path:
    path = CACHE / f"{name}_{hashlib.sha256(_toolchain() + key).hexdigest()[:16]}{suffix}"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                make(path.with_suffix(".partial"))
                path.with_suffix(".partial").rename(path)
    return path


@cache
def _standard_headers() -> Path:
    """Precompiled, since parsing them would take a fifth of each kernel's time."""
    text = "".join(f"#include <{name}>\n" for name in _STANDARD_HEADERS)
    header = cached_file("standard", text.encode(), ".h", lambda path: path.write_text(text))
    cached_file(
        "standard", text.encode(), ".h.gch", lambda path: run_compiler(["-xc++-header", header, "-o", path])
    )
    return header


@cache
def _compile(unit: Unit, _version: bytes) -> Path:
    """Keyed on disk by the preprocessed text, so that a change rebuilds only what includes it."""
    name = unit.path.relative_to(unit.hip) if unit.path.is_relative_to(unit.hip) else unit.path
    arguments = [*unit.flags, "-xc++", str(name)]
    text = run_compiler([*arguments, "-E"], unit.hip)
    arguments += ["-include", str(_standard_headers()), "-c", "-o"]
    return cached_file(unit.path.stem, text, ".o", lambda path: run_compiler([*arguments, path], unit.hip))


def digest_of_headers(*folders: Path) -> bytes:
    """Of the headers in them, but for the CPU kernel's."""
    headers = (
        path
        for folder in folders
        for path in sorted(folder.rglob("*.h"))
        if BINDING / "cpu" not in path.parents
    )
    return hashlib.sha256(b"".join(path.read_bytes() for path in headers)).digest()


def shared_library(name: str, units: Sequence[Unit], link_flags: Sequence[str]) -> Path:
    """Compiles what is not cached, and links it."""
    headers = {hip: digest_of_headers(hip, EMULATOR.parent, BINDING) for hip in {unit.hip for unit in units}}
    versions = [headers[unit.hip] + unit.path.read_bytes() for unit in units]

    def link(path: Path) -> None:
        with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS", 0)) or os.cpu_count()) as pool:
            objects = list(pool.map(_compile, units, versions))
        run_compiler(["-shared", *objects, *link_flags, "-o", path])

    settings = repr([torch.__version__, link_flags, *(unit.flags for unit in units)])
    return cached_file(name, b"".join(versions) + settings.encode(), ".so", link)


def build(target: str, kernels: Sequence[Unit], with_ops: bool = True) -> Path:
    """Links `kernels` with the emulated machine and, `with_ops`, the product's binding."""
    checks = [path for path in sorted(BINDING.glob("*.cpp")) if not path.stem.endswith("_backend")]
    binding = [EMULATOR / "binding.cpp", *checks] if with_ops else []
    units = [
        *(Unit(unit.path, unit.hip, target_flags(unit.target or target) + unit.flags) for unit in kernels),
        Unit(EMULATOR / "device.cpp", flags=target_flags(target)),
        *(Unit(path, flags=("-O3",)) for path in sorted(EMULATOR.glob("machine/*.cpp"))),
        *(Unit(path, flags=_TORCH_FLAGS) for path in binding),
    ]
    libraries = [f"-L{TORCH / 'lib'}", f"-Wl,-rpath,{TORCH / 'lib'}", "-ltorch_cpu"] if with_ops else []
    return shared_library(target, units, libraries)


def product_kernels(target: str, hip: Path = HIP, patterns: str | None = None) -> list[Unit]:
    """`patterns` choose attention kernels by name, as FMHA_KERNELS does without them."""
    configs = registry.configs_for(target, hip, patterns)
    # NVIDIA's targets differ in their mma.sync kernels only where those convert FP8. The rest are shared.
    owners = [c.targets[0] if all("float8" not in name for name in c.cache_dtypes) else None for c in configs]
    instances = zip(registry.instances(configs), owners, strict=True)
    return [
        *(Unit(path, hip) for path in sorted(hip.rglob("*.cu"))),
        *(Unit(path, hip, ("-O1",), owner) for path, owner in instances),
    ]
