"""Builds the whole extension for GPUs that this machine need not have, loads it, and checks its code.

Usage: python -m tools.cross_compile [TARGET ...]
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

from tools import toolchain
from tools.machine_code import CompiledKernel, read_kernels
from tools.registry import SMALL_KERNELS, KernelConfig, configs_for
from tools.toolchain import AMD_TARGETS, NVIDIA_TARGETS, ROOT

BUILD = ROOT / "build" / "cross"

# With 32 rows to a warp, and with 16.
_AMD_OPCODES = {
    "gfx942": ("v_mfma_f32_32x32x8", "v_mfma_f32_16x16x16"),
    "gfx950": ("v_mfma_f32_32x32x16", "v_mfma_f32_16x16x32"),
}
# NVIDIA's kernels ask for theirs at launch; a static_assert in hip/arch holds that to the limit.
_STATIC_SHARED_LIMITS = {"gfx942": 64 << 10, "gfx950": 160 << 10}
_LOAD = "import sys, torch; torch.ops.load_library(sys.argv[1]); print(torch.ops.fmha.built_targets())"


def library_path(target: str) -> Path:
    return BUILD / ("rocm" if target in AMD_TARGETS else "cuda") / "fmha" / "_C.abi3.so"


def _rocm_home() -> Path:
    return toolchain.write_hipcc(BUILD / "rocm-home", toolchain.hip_compiler()).parents[1]


def _is_default_cuda_build(targets: list[str]) -> bool:
    """The default build holds these targets and also PTX for later GPUs."""
    return targets == list(NVIDIA_TARGETS)


def build(targets: list[str]) -> Path:
    """Builds one library for `targets`, which are of one vendor."""
    if targets[0] in AMD_TARGETS:
        vendor, home, wanted = "rocm", _rocm_home(), {"PYTORCH_ROCM_ARCH": ";".join(targets)}
    else:
        digits = [target.removeprefix("sm_").rstrip("af") for target in targets]
        versions = [
            f"{n[:-1]}.{n[-1]}{t.removeprefix('sm_' + n)}" for n, t in zip(digits, targets, strict=True)
        ]
        listed = "" if _is_default_cuda_build(targets) else ";".join(versions)
        vendor, home, wanted = "cuda", toolchain.cuda_home(), {"TORCH_CUDA_ARCH_LIST": listed}
    folder = BUILD / vendor
    folder.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", "tools.cross_setup", vendor, str(home), "build_ext"]
    command += ["--build-lib", str(folder), "--build-temp", str(folder / "objects")]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # for ninja
    environment = {"MAX_JOBS": str(os.cpu_count()), **os.environ, **wanted, "PATH": path}
    result = subprocess.run(
        command, cwd=ROOT, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    (folder / "build.log").write_text(result.stdout)
    if result.returncode != 0:
        raise SystemExit(f"{result.stdout}\nthe {vendor} build failed")
    return library_path(targets[0])


def _matrix_opcode(config: KernelConfig, target: str) -> str:
    if opcodes := _AMD_OPCODES.get(target.partition(":")[0]):
        return opcodes[config.warp_m == 16]
    return "HGMMA" if config.uses_wgmma else "HMMA.16816"


def problems_of(kernel: CompiledKernel) -> list[str]:
    used = kernel.resources
    problems = []
    if used.spills or used.scalar_spills:
        problems.append(f"spills ({used.spills} vector, {used.scalar_spills or 0} scalar)")
    if used.scratch_bytes:
        problems.append(f"uses {used.scratch_bytes} bytes of scratch")
    if (used.shared_bytes or 0) > _STATIC_SHARED_LIMITS.get(kernel.target, 48 << 10):
        problems.append(f"uses {used.shared_bytes} bytes of shared memory")
    if kernel.config:
        opcode = _matrix_opcode(kernel.config, kernel.target)
        if not any(instruction.opcode.startswith(opcode) for instruction in kernel.instructions):
            problems.append(f"has no {opcode}")
    return problems


def check(library: Path, targets: list[str]) -> list[str]:
    loaded = subprocess.run([sys.executable, "-c", _LOAD, library], text=True, capture_output=True)
    built = ",".join(targets) + (",compute_90" if _is_default_cuda_build(targets) else "")
    problems = [] if loaded.stdout.strip() == built else [f"{library} does not load: {loaded}"]
    kernels = read_kernels(library)
    for target in targets:
        own = [kernel for kernel in kernels if kernel.target == target]
        print(f"{target}: {len(own)} kernels")
        wanted = {*SMALL_KERNELS, *(config.name for config in configs_for(target))}
        problems += [
            f"{target}: {name} is missing" for name in sorted(wanted - {kernel.name for kernel in own})
        ]
        problems += [
            f"{target} {kernel.name}: {problem}" for kernel in own for problem in problems_of(kernel)
        ]
    return problems


def chosen_targets(description: str | None) -> list[str]:
    every = [*AMD_TARGETS, *NVIDIA_TARGETS]
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"of {', '.join(every)}; by default all")
    targets = parser.parse_args().targets or every
    if unknown := [target for target in targets if target not in every]:
        parser.error(f"unknown target {unknown[0]}; choose from {', '.join(every)}")
    return list(dict.fromkeys(targets))


def main() -> None:
    chosen, problems = chosen_targets(__doc__), []
    for vendor_targets in (AMD_TARGETS, NVIDIA_TARGETS):
        if targets := [target for target in chosen if target in vendor_targets]:
            start = time.monotonic()
            library = build(targets)
            print(f"built {library.relative_to(ROOT)} in {time.monotonic() - start:.0f} s", flush=True)
            problems += check(library, targets)
    if problems:
        raise SystemExit("\n".join(problems))
    print("all load, use their matrix instructions, and have no spills or scratch")


if __name__ == "__main__":
    try:
        main()
    except toolchain.MissingToolError as error:
        raise SystemExit(str(error)) from None
