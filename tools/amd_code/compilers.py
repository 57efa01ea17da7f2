"""Compiles every AMD kernel with other compilers, under the flags that setup.py gives each, and checks it.

`ci/install-tools --amd-compilers` installs them.
"""

import argparse
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from tools import toolchain
from tools.amd_code.checks import report
from tools.machine_code import read_kernels
from tools.registry import configs_for, instances
from tools.toolchain import AMD_TARGETS, ROOT
from torch_ext.build_support.flags import GPU_FLAGS
from torch_ext.build_support.rocm import hipcc_tuning

BUILD = ROOT / "build" / "amd-code"


def _installed(path: str) -> Path:
    if not (file := ROOT / "build" / "tools" / path).exists():
        raise toolchain.MissingToolError(f"{file} is missing; `ci/install-tools --amd-compilers` installs it")
    return file


def _clang(major: int) -> list[str]:
    linkers = toolchain.find("lld").resolve().parent
    clang = toolchain.hip_compiler(_installed(f"clang-{major}/bin/clang++"))
    return [*clang, f"-B{linkers}", "--gcc-toolchain=/usr"]  # conda-forge's libstdc++ is too new for clang 18


def _rocm(release: str, front_end: int) -> list[str]:
    library = _installed(f"rocm-{release}/rocm/llvm/librocmllvm.so")
    python = ["env", f"PYTHONPATH={ROOT}", sys.executable]
    return [*python, "-m", "tools.amd_code.rocm_llvm", str(library), *_clang(front_end)]


COMPILERS: dict[str, Callable[[], list[str]]] = {
    "clang-20": partial(_clang, 20),
    "clang-22": toolchain.hip_compiler,
    "rocm-6.4.4": partial(_rocm, "6.4.4", front_end=18),
    "rocm-7.0.2": partial(_rocm, "7.0.2", front_end=20),
    "rocm-7.2.2": partial(_rocm, "7.2.2", front_end=20),
}


def compile_kernels(name: str, command: list[str], with_small_kernels: bool = True) -> list[Path]:
    """Returns a code object for each source file and target."""
    folder = BUILD / name
    shutil.rmtree(folder, ignore_errors=True)
    hipcc = toolchain.write_hipcc(folder, command)
    flags = [*GPU_FLAGS, *hipcc_tuning(hipcc, AMD_TARGETS[0])]
    print(f"{name}: compiling with {' '.join(flags)}", flush=True)
    flags += [f"-I{ROOT / 'hip'}", '-DFMHA_BUILT_TARGETS=""', "--cuda-device-only", "--no-gpu-bundle-output"]

    def compile_one(source: Path, target: str) -> Path:
        output = folder / f"{source.stem}.{target}.hsaco"
        if subprocess.run([hipcc, *flags, f"--offload-arch={target}", "-c", source, "-o", output]).returncode:
            raise SystemExit(f"{name} does not compile {source} for {target}")
        return output

    common = sorted((ROOT / "hip").rglob("*.cu")) if with_small_kernels else []
    targets = ["gfx942"] if name.startswith("rocm-6") else AMD_TARGETS
    units = [(source, target) for target in targets for source in (*common, *instances(configs_for(target)))]
    with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS") or os.cpu_count() or 1)) as pool:
        return list(pool.map(lambda unit: compile_one(*unit), units))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.amd_code.compilers", description=__doc__)
    parser.add_argument("--only", choices=COMPILERS, action="append", help="use just this compiler")
    commands = {name: COMPILERS[name]() for name in parser.parse_args().only or COMPILERS}
    failed = []
    for name, command in commands.items():
        if not report([kernel for file in compile_kernels(name, command) for kernel in read_kernels(file)]):
            failed.append(name)
    if failed:
        raise SystemExit(f"failed under {', '.join(failed)}; the code objects are in {BUILD}")


if __name__ == "__main__":
    try:
        main()
    except toolchain.MissingToolError as error:
        raise SystemExit(str(error)) from None
