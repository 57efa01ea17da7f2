"""`fmha doctor`: what is installed, which kernel each device gets, and whether its results are right."""

import argparse
import platform
from collections import Counter
from typing import Any

import torch

import fmha
from fmha._core import library

# A long prefill, a chunk, a decode row and an empty request, so that both tile sizes run.
_Q_LENS, _KV_LENS = (150, 17, 1, 0), (150, 90, 300, 0)
_DTYPES = (torch.float16, torch.bfloat16)


def add_parser(subparsers: Any) -> None:
    summary = "check the installation, and test the kernel of each device"
    parser = subparsers.add_parser("doctor", help=summary, description=summary)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    _report("python", platform.python_version())
    _report("torch", f"{torch.__version__} ({_torch_build()})")
    healthy = [_check_library()]
    devices = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    healthy += [_check_device(device) for device in devices]
    if len(devices) == 1:
        _report("GPUs", "torch sees none")
    print("All is well." if all(healthy) else "Problems found: see FAILED above.")
    return 0 if all(healthy) else 1


def _report(label: str, text: str) -> None:
    print(f"{label:<15} {text}", flush=True)  # the next step may crash the process


def _torch_build() -> str:
    if torch.version.hip:
        return f"ROCm {torch.version.hip}"
    return f"CUDA {torch.version.cuda}" if torch.version.cuda else "CPU only"


def _built_targets() -> list[str]:
    return [target for target in torch.ops.fmha.built_targets().split(",") if target]


def _check_library() -> bool:
    """Compares the targets that the library claims with the code that it holds."""
    from fmha.code_objects import FormatError, iter_code_objects, parse_target

    claimed = _built_targets()
    _report("library", str(library.PATH))
    _report("built targets", ", ".join(claimed) or "none (CPU only)")
    kernels: Counter[str] = Counter()
    problems: list[str] = []
    try:
        for code in iter_code_objects(library.PATH):
            # The build, like nvcc, calls PTX compute_90.
            name = code.target.replace("sm_", "compute_") if code.kind == "ptx" else code.target
            kernels[name] += len(code.kernels)
            problems += code.warnings
    except FormatError as error:
        problems.append(str(error))
    if kernels:
        _report("GPU code", ", ".join(f"{name} ({count} kernels)" for name, count in kernels.items()))
    present = {parse_target(name) or name for name, count in kernels.items() if count}
    missing = [name for name in claimed if (parse_target(name) or name) not in present]
    problems += [f"the library has no kernels for {name}" for name in missing]
    for problem in problems:
        _report("", f"FAILED: {problem}")
    return not problems


def _check_device(device: str) -> bool:
    try:
        _report(device, _device_name(device))
        # For a GPU that the build does not cover, this raises the op's own error, with the rebuild command.
        _report("  kernel", _describe_backend(device))
        _self_test(device)
    except (RuntimeError, AssertionError) as error:
        _report("", f"FAILED: {error}")
        return False
    _report("  self-test", "matches the reference in fp16 and bf16")
    return True


def _device_name(device: str) -> str:
    if device == "cpu":
        return f"{platform.machine()}, {torch.get_num_threads()} threads"
    gpu = torch.cuda.get_device_properties(device)
    return f"{gpu.name} ({gpu.gcnArchName if torch.version.hip else f'sm_{gpu.major}{gpu.minor}'})"


def _describe_backend(device: str) -> str:
    return torch.ops.fmha.describe_backend(torch.empty(1, device=device))


def _self_test(device: str) -> None:
    from fmha.testing import assert_close, make_batch

    for dtype in _DTYPES:
        batch = make_batch(_Q_LENS, _KV_LENS, heads=4, kv_heads=2, head_dim=128, dtype=dtype, causal=True)
        moved = batch.to(device)
        if dtype == _DTYPES[-1]:
            _report("  launches", ", ".join(fmha.explain(*moved.args, **moved.options)))
        out, lse = fmha.batch_prefill(*moved.args, **moved.options)
        assert_close((out.cpu(), lse.cpu()), *batch.args, **batch.options)
