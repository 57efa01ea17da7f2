"""Runs a launch as nvcc's PTX of that kernel, in tools/ptx, and not as its source."""

import re
import subprocess
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fmha._core.memory import span
from tools import ptx, registry, toolchain
from tools.emulator._native import Launch
from tools.emulator._table_spans import table_spans
from tools.emulator.build import BuildError, cached_file, digest_of_headers
from torch_ext.build_support.flags import GPU_FLAGS

TARGETS = ("sm_80", "sm_90a")


@cache
def _nvcc() -> tuple[list[str], bytes]:
    """The command with the flags of a user's build, and its version."""
    from torch.utils.cpp_extension import COMMON_NVCC_FLAGS  # warns where there is no GPU

    nvcc = str(toolchain.cuda_home() / "bin" / "nvcc")
    flags = [*COMMON_NVCC_FLAGS, *GPU_FLAGS, '-DFMHA_BUILT_TARGETS=""']
    return [nvcc, *flags], subprocess.check_output([nvcc, "--version"])


def compile_to_ptx(source: Path, target: str, hip: Path) -> Path:
    nvcc, version = _nvcc()
    command = [*nvcc, "-I.", "-ptx", f"-arch={target.replace('sm', 'compute')}"]

    def make(path: Path) -> None:
        result = subprocess.run([*command, source, "-o", path], cwd=hip, text=True, capture_output=True)
        if result.returncode != 0:
            raise BuildError(result.stderr)

    key = digest_of_headers(hip) + source.read_bytes() + version + repr(command).encode()
    return cached_file(f"{source.stem}_{target}", key, ".ptx", make)


@cache
def _load(path: Path) -> list[ptx.Kernel]:
    return ptx.load_kernels(path.read_text())


def buffer_of(name: str, tensor: Tensor, writable: bool) -> ptx.Buffer:
    """A view owns only its own elements, and not those between them."""
    width = tensor.element_size()
    owned = torch.zeros(span(tensor.shape, tensor.stride()) * width, dtype=torch.bool, device="cpu")
    owned.as_strided((*tensor.shape, width), (*(stride * width for stride in tensor.stride()), 1)).fill_(True)
    return ptx.Buffer(name, tensor.data_ptr(), len(owned), writable, None if owned.all() else owned.numpy())


class InterpretedCall:
    """The launches of one call."""

    def __init__(
        self,
        target: str,
        hip: Path,
        tensors: dict[str, Tensor],
        writable: tuple[str, ...],
        seed: int,
        eager: bool,
    ) -> None:
        self._target, self._hip, self._seed, self._eager = target, hip, seed, eager
        self._arguments = {
            name: buffer_of(name, x, name in writable) for name, x in tensors.items() if x.numel()
        }
        if table := self._arguments.get("page_table"):
            live = np.zeros(table.size, bool)  # up to each request's `max_page_table_idx`
            for begin, end in table_spans(tensors):
                live[begin:end] = True
            table.owned = live if table.owned is None else live & table.owned
        self.kernels: list[str] = []  # that have run

    def __call__(self, launch: Launch) -> None:
        [name] = re.findall(r"(\w+)\W*$", launch.kernel)
        allocations = [ptx.Buffer("a result or scratch", *each, writable=True) for each in launch.allocations]
        self._compiled(name).launch(
            [launch.arguments, launch.first_block.to_bytes(4, "little")],
            ptx.GlobalMemory([*self._arguments.values(), *allocations]),
            blocks=launch.blocks,
            threads=launch.threads,
            shared_bytes=launch.shared_bytes,
            seed=self._seed,
            eager=self._eager,
        )
        self.kernels.append(name)

    def _compiled(self, name: str) -> ptx.Kernel:
        source = self._hip / "host" / "launch.cu"
        if name not in registry.SMALL_KERNELS:
            [config] = (each for each in registry.every_config(self._hip) if each.name == name)
            [source] = registry.instances([config])
        kernels = _load(compile_to_ptx(source, self._target, self._hip))
        [kernel] = (each for each in kernels if f"{len(name)}{name}" in each.name)
        return kernel
