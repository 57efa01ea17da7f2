"""Runs a command, with a CUDA torch, on GPUs that are stood in for. Its times are not speeds."""

import argparse
import json
import os
from pathlib import Path

from tools import probes, toolchain
from tools.emulator.build import BINDING, Unit, build, product_kernels, shared_library
from tools.probes.harness import emulated_library
from tools.stand_in.gpus import GPUS, Gpu

HERE = Path(__file__).resolve().parent


def _runtime() -> Path:
    headers = (f"-I{toolchain.cuda_home() / 'include'}", f"-I{BINDING}")
    flags = ("-fvisibility=default", *headers, "-D__HIP_PLATFORM_AMD__")
    units = [Unit(path, flags=flags) for path in sorted(HERE.glob("runtime/*.cpp"))]
    # Under the driver's name, so that whoever opens the driver gets this.
    return shared_library("stand_in", units, ["-Wl,-soname,libcuda.so.1"])


def _libtorch_hip() -> Path:
    unit = Unit(HERE / "libtorch_hip.cpp", flags=("-fvisibility=default",))
    return shared_library("libtorch_hip", [unit], ["-Wl,-soname,libtorch_hip.so"])


def _describe(gpu: Gpu) -> str:
    """A line for runtime/gpus.cpp."""
    libraries = []
    if target := gpu.emulated_as:
        libraries = [
            build(target, product_kernels(target), with_ops=False),
            emulated_library(probes.SOURCE, target),
        ]
    fields = [f"stand-in {gpu.name}", gpu.major, gpu.minor, gpu.multiprocessors, gpu.shared_kib * 1024]
    return " ".join(json.dumps(field, ensure_ascii=False) for field in [*fields, *map(str, libraries)])


def _put_first(variable: str, path: Path) -> None:
    os.environ[variable] = os.pathsep.join(filter(None, [str(path), os.environ.get(variable)]))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.stand_in", description=__doc__)
    add = parser.add_argument
    add("--gpus", default="h100", help=f"one for each device, joined by commas: {', '.join(GPUS)}")
    add("--host-kernels", action="store_true", help="compute torch's own GPU ops on the host; else they fail")
    add("--rocm", action="store_true", help="load a stub libtorch_hip.so, for a ROCm build of fmha")
    add("command", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    if not arguments.command:
        parser.error("a command is needed")
    names = arguments.gpus.replace(",", " ").lower().split()
    if unknown := [name for name in names if name not in GPUS]:
        parser.error(f"unknown GPU {unknown[0]!r}; accepted: {', '.join(GPUS)}")

    os.environ["FMHA_STAND_IN_GPUS"] = "\n".join(_describe(GPUS[name]) for name in names)
    if arguments.rocm:
        os.environ["FMHA_STAND_IN_LIBTORCH_HIP"] = str(_libtorch_hip())
    if arguments.host_kernels:
        os.environ["FMHA_STAND_IN_HOST_KERNELS"] = "1"
        _put_first("PATH", HERE / "bin")
    _put_first("PYTHONPATH", HERE / "site")
    _put_first("LD_PRELOAD", _runtime())
    os.execvp(arguments.command[0], arguments.command)


if __name__ == "__main__":
    try:
        main()
    except (toolchain.MissingToolError, FileNotFoundError) as error:
        raise SystemExit(str(error)) from None
