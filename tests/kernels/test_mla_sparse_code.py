"""What AMD's machine code keeps in flight in an MLA decode."""

import pytest

from tools.amd_code import compilers
from tools.amd_code.streams import kib_in_flight, staging_drains
from tools.machine_code import read_kernels
from tools.report.model.operations import Kind, Operation


def test_a_wait_for_all_of_a_tiles_pieces_is_found():
    piece, page_id = Operation(Kind.GLOBAL, bytes=1024), Operation(Kind.GLOBAL, bytes=256)
    assert staging_drains([page_id, *[Operation(Kind.WAIT, vmcnt=4), piece] * 4]) == []
    [drain] = staging_drains([*[piece] * 4, page_id, Operation(Kind.WAIT, vmcnt=1)])
    assert "leaves 0 of a tile's 4096 bytes" in drain


@pytest.mark.slow
def test_an_mla_decode_keeps_64_kib_in_flight(monkeypatch, tmp_path):
    monkeypatch.setenv("FMHA_KERNELS", "mla_decode_d576_bf16")
    monkeypatch.setattr(compilers, "BUILD", tmp_path)
    files = compilers.compile_kernels("clang-22", compilers.COMPILERS["clang-22"](), with_small_kernels=False)
    gfx942, gfx950 = (kib_in_flight(kernel) for file in files for kernel in read_kernels(file))
    assert min(gfx942, gfx950) >= 64
