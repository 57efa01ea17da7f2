"""The NVIDIA lane maps that the probes hold the emulator to are CuTe's."""

import json
import subprocess
from importlib.metadata import files
from pathlib import Path

import pytest
import torch

from tools import toolchain
from tools.emulator.build import run_compiler
from tools.probes import layouts


@pytest.fixture(scope="module")
def cute(tmp_path_factory):
    try:
        cuda_headers = toolchain.cuda_home() / "include"
    except toolchain.MissingToolError as error:
        pytest.skip(f"CuTe needs CUDA's headers: {error}")
    tensor_header = next(file for file in files("nvidia-cutlass") if file.match("cute/tensor.hpp"))
    includes = [Path(tensor_header.locate()).parents[1], cuda_headers, cuda_headers / "cccl"]
    program = tmp_path_factory.mktemp("cute") / "layouts"
    source = Path(__file__).with_name("cute_layouts.cpp")
    run_compiler(["-O0", "-w", *(f"-I{folder}" for folder in includes), source, "-o", program])
    lines = subprocess.check_output([program], text=True).splitlines()
    return {name: table for line in lines if line.startswith("{") for name, table in json.loads(line).items()}


def grid(rows, columns):
    return torch.arange(rows)[:, None], torch.arange(columns)


@pytest.mark.thorough
def test_layouts_are_cutes(cute, subtests):
    """One test, so that the headers are compiled once however the tests are spread over workers."""
    for name, lane_map, threads, elements, rows in [
        ("mma_a", layouts.mma_a_or_result, 32, 8, 16),
        ("mma_b", layouts.mma_b, 32, 4, 8),
        ("mma_result", layouts.mma_a_or_result, 32, 4, 16),
        ("wgmma_a", layouts.mma_a_or_result, 128, 8, 64),
        ("wgmma_result", layouts.mma_a_or_result, 128, 64, 64),
    ]:
        with subtests.test(name):
            row, column = lane_map(*grid(threads, elements))
            assert (row + rows * column).flatten().tolist() == cute[name]

    with subtests.test("ldmatrix"):
        addressed = torch.tensor(cute["ldmatrix_source"]).view(32, 8)
        assert (
            addressed[layouts.ldmatrix_transposed(*grid(32, 8))].flatten().tolist() == cute["ldmatrix_result"]
        )

    with subtests.test("stmatrix"):
        addressed = torch.tensor(cute["stmatrix_target"]).view(32, 8)
        assert addressed[layouts.stmatrix(*grid(32, 8))].flatten().tolist() == cute["stmatrix_held"]

    with subtests.test("swizzle"):
        assert (
            layouts.swizzled_panels(*grid(64, 128), rows=64).flatten().tolist()
            == cute["k_tile"]
            == cute["v_tile"]
        )

    with subtests.test("descriptors"):
        cutes_k, our_k, cutes_v, our_v = cute["descriptors"]
        assert (our_k, our_v) == (cutes_k, cutes_v)
