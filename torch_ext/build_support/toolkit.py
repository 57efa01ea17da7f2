"""What the ROCm and CUDA builds share: choosing targets, and checking the toolkit before a long build."""

import os
import re
import shlex
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import torch
from setuptools import Extension
from torch.utils import cpp_extension


@dataclass
class GpuBuild:
    """What a vendor's toolkit adds to the build. The default is a build for the CPU alone."""

    targets: list[str] = field(default_factory=list)
    compiler_flags: list[str] = field(default_factory=list)
    library_folders: list[str] = field(default_factory=list)
    source_root: Path = Path()  # the checkout, or a copy of its sources


def say(message: str) -> None:
    print(f"fmha: {message}", flush=True)


def split_list(text: str) -> list[str]:
    return list(dict.fromkeys(re.findall(r"[^;,\s]+", text)))


def keep_supported(variable: str, wanted: list[str], supported: list[str], accepted: str) -> list[str]:
    """Names and leaves out the unsupported targets, since container images preset long lists for torch."""
    if not supported:
        raise SystemExit(f"fmha: {variable} names {', '.join(wanted)}, but fmha has kernels for {accepted}")
    for target in wanted:
        if target not in supported:
            say(f"leaving out {target} from {variable}: fmha has kernels for {accepted}")
    return supported


def recent_enough(
    targets: list[str], first_releases: dict[str, tuple[int, int]], toolkit: str, release: tuple[int, ...]
) -> list[str]:
    """The targets that this release of the toolkit can compile. It is an error if there is none."""
    firsts = {target: first_releases[target.split(":")[0]] for target in targets}
    too_old = [f"{t} needs {toolkit} {f[0]}.{f[1]} or later" for t, f in firsts.items() if release < f]
    if len(too_old) == len(targets):
        raise SystemExit(
            f"fmha: this is {toolkit} {release[0]}.{release[1]}, but {' and '.join(too_old)}; "
            "use a later release, or set FMHA_CPU_ONLY=1"
        )
    for reason in too_old:
        say(f"leaving out a target: {reason}")
    return [target for target, first in firsts.items() if release >= first]


def toolkit_compiler(variable: str, home: str | None, name: str) -> Path:
    compiler = Path(str(home), "bin", name)
    if not os.access(compiler, os.X_OK):
        raise SystemExit(
            f"fmha: there is no {compiler}; set {variable} to the toolkit's folder, or FMHA_CPU_ONLY=1"
        )
    return compiler


def require_gpu_libraries(library: Extension) -> None:
    """Tries to link an empty library, because the real link comes only after minutes of compiling."""
    variable = "ROCM_HOME" if torch.version.hip else "CUDA_HOME"
    flags = [*(f"-L{folder}" for folder in library.library_dirs), *(f"-l{n}" for n in library.libraries)]
    linker = shlex.split(f"{cpp_extension.get_cxx_compiler()} {os.environ.get('LDFLAGS', '')}")
    with tempfile.TemporaryDirectory() as folder:
        command = [*linker, "-shared", *flags, "-o", f"{folder}/empty.so"]
        result = subprocess.run(command, text=True, capture_output=True)
    if result.returncode != 0:
        raise SystemExit(
            f"{result.stderr}fmha: cannot link with the toolkit in {getattr(cpp_extension, variable)}; "
            f"set {variable} to the folder that holds its bin and lib, or FMHA_CPU_ONLY=1"
        )
