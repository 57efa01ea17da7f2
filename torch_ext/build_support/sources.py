"""Lists the files that a build compiles. Paths are relative to the checkout, as setuptools requires."""

import hashlib
import os
import re
import runpy
from pathlib import Path

from .toolkit import GpuBuild, say

HIP = Path("hip")
SOURCE_ROOTS = (HIP, Path("torch_ext/csrc"))
REGISTRY_SCRIPT = "hip/configs/registry.py"
_GPU_BINDING = "gpu_backend.cpp"


def native_files() -> list[Path]:
    """Every header and source file of the checkout."""
    paths = (path for folder in SOURCE_ROOTS for path in folder.rglob("*"))
    return sorted(path for path in paths if path.suffix in (".h", ".cpp", ".cu"))


def translation_units(gpu: GpuBuild) -> list[Path]:
    files = native_files()
    if not gpu.targets:
        return [path for path in files if path.suffix == ".cpp" and path.name != _GPU_BINDING]
    files += _kernel_instances(gpu.targets, Path("build", "instances"))
    if gpu.source_root != Path():
        copy_for_hipify(files, gpu.source_root)
    return [gpu.source_root / path for path in files if path.suffix != ".h"]


def copy_for_hipify(files: list[Path], root: Path) -> None:
    """hipify writes beside its input, so a copy keeps the checkout clean.

    torch's ROCm build does not notice a changed header. So the copy of each GPU source ends with a digest of
    all that it includes. A copy that is already right keeps its time, and is not compiled again.
    """
    for path in files:
        text, copy = path.read_bytes(), root / path
        if path.suffix == ".cu":
            digest = hashlib.sha256(b"".join(header.read_bytes() for header in _included_by(path)))
            text += f"// {digest.hexdigest()}\n".encode()
        if not copy.exists() or copy.read_bytes() != text:
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(text)


def _included_by(source: Path) -> list[Path]:
    """The source and every header of ours that it includes, directly or not."""
    found = [source]
    for path in found:
        for name in re.findall(r'#include "(.+)"', path.read_text()):
            found += [
                root / name for root in SOURCE_ROOTS if (root / name).exists() and root / name not in found
            ]
    return found


def _kernel_instances(targets: list[str], folder: Path) -> list[Path]:
    """Writes a source file for each kernel of the registry that this build holds."""
    registry = runpy.run_path(REGISTRY_SCRIPT)
    patterns = os.environ.get(registry["FILTER_VARIABLE"], "")
    try:
        configs = registry["choose"](registry["read"](HIP), targets, patterns)
    except ValueError as error:
        raise SystemExit(f"fmha: {error}") from None
    if patterns:
        say(f"of the attention kernels, FMHA_KERNELS leaves {', '.join(c.name for c in configs) or 'none'}")
    return registry["write_instances"](configs, folder)
