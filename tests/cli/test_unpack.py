import struct
import sys

import pytest

from fmha.code_objects import serves
from tests.cli.samples import run_tool


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("image", "kind", "served", "not_served"),
    [
        ("gfx942", "hsaco", "gfx942 gfx942:xnack- gfx942:sramecc+:xnack+", "gfx950 gfx90a sm_90 gfx94"),
        ("gfx942:xnack-", "hsaco", "gfx942:xnack- gfx942:sramecc+:xnack-", "gfx942 gfx942:xnack+"),
        ("gfx9-4-generic", "hsaco", "gfx942 gfx950:xnack- gfx9-4-generic", "gfx90a"),
        ("sm_80", "cubin", "sm_80 sm_86 sm_89", "sm_75 sm_90 gfx942"),
        ("sm_80", "ptx", "sm_80 sm_90a sm_120", "sm_75"),
        ("sm_90a", "ptx", "sm_90 sm_90a", "sm_100"),
        ("sm_100f", "cubin", "sm_100 sm_100a sm_100f sm_103 sm_103a", "sm_90 sm_101 sm_110 sm_120"),
        ("sm_100f", "ptx", "sm_103", "sm_120"),
        ("sm_103f", "cubin", "sm_103", "sm_100 sm_100f"),
        ("sm_100a", "cubin", "sm_100 sm_100a", "sm_103 sm_100f"),
    ],
)
def test_compatibility(image, kind, served, not_served):
    assert [
        target for target in f"{served} {not_served}".split() if serves(image, target, kind)
    ] == served.split()


def test_images_equal_those_of_cuobjdump(cli, samples, tmp_path):
    theirs, ours = tmp_path / "theirs", tmp_path / "new" / "ours"
    theirs.mkdir()
    run_tool("cuobjdump", "-xelf", "all", "-xptx", "all", samples.cuda_object(), cwd=theirs)
    outcome = cli("unpack", samples.cuda_object(), "--output", ours)
    assert (outcome.status, sorted(outcome.out.splitlines())) == (0, sorted(map(str, ours.iterdir())))
    ours, theirs = (
        sorted((path.suffix, path.read_bytes()) for path in folder.iterdir()) for folder in (ours, theirs)
    )
    assert ours == theirs
    assert len(ours) == 5


def test_picks_nvidia_images_by_compatibility(cli, samples, tmp_path):
    assert cli("unpack", samples.cuda_object(), "--target", "sm_103", "--output", tmp_path).status == 0
    assert {name.split(".", 2)[2] for name in contents(tmp_path)} == {
        "sm_80.ptx",
        "sm_100f.cubin",
    }


def test_picks_amd_images_by_compatibility(cli, samples, tmp_path):
    assert cli("unpack", samples.bundle(3), "--target", "gfx942:xnack-", "--output", tmp_path).status == 0
    assert contents(tmp_path) == {"bundle-3.0.gfx942.hsaco": samples.hsaco("gfx942").read_bytes()}


def test_no_match_lists_what_is_there_and_makes_nothing(cli, samples, tmp_path):
    error = cli("unpack", samples.cubin("sm_100a"), "--target", "sm_103", "--output", tmp_path / "out").error
    assert error.endswith("no image for sm_103; it holds sm_100a (cubin)")
    assert "no GPU code" in cli("unpack", sys.executable, "--output", tmp_path / "out").error
    assert contents(tmp_path) == {}


def test_unknown_kind_is_named_and_written(cli, samples, tmp_path):
    fatbin = bytearray(samples.fatbin("none").read_bytes())
    struct.pack_into("<H", fatbin, 16, 77)
    (tmp_path / "k").write_bytes(fatbin)
    assert cli("inspect", tmp_path / "k", "--json").objects[0]["kind"] == "unknown-77"
    assert cli("unpack", tmp_path / "k", "--target", "sm_90", "--output", tmp_path).status == 0
    assert contents(tmp_path)["k.0.sm_90a.unknown-77.bin"] == samples.cubin("sm_90a").read_bytes()


def test_names_in_the_file_choose_no_path(cli, tmp_path):
    entry_id = b"hipv4-amdgcn-amd-amdhsa--gfx942/../../escaped"
    table = struct.pack("<QQQQ", 1, 56 + len(entry_id), 4, len(entry_id)) + entry_id
    (tmp_path / "k").write_bytes(b"__CLANG_OFFLOAD_BUNDLE__" + table + b"code")
    assert cli("unpack", tmp_path / "k", "--output", tmp_path / "a" / "b").status == 0
    files = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file()}
    assert files == {"k", "a/b/k.0.unknown.unknown.bin"}


def test_nothing_is_overwritten_unasked_or_through_a_link(cli, samples, tmp_path):
    precious, output = tmp_path / "precious", tmp_path / "out"
    precious.write_bytes(b"mine")
    output.mkdir()
    (output / "bundle-3.1.gfx950.hsaco").symlink_to(precious)
    assert "--force" in cli("unpack", samples.bundle(3), "--output", output).error
    assert contents(output) == {"bundle-3.1.gfx950.hsaco": b"mine"}
    assert cli("unpack", samples.bundle(3), "--output", output, "--force").status == 0
    assert contents(output)["bundle-3.1.gfx950.hsaco"] == samples.hsaco("gfx950").read_bytes()
    assert precious.read_bytes() == b"mine"
    assert cli("unpack", samples.bundle(3), "--output", precious).error.endswith("precious: not a folder")


def test_a_fault_late_in_the_file_leaves_nothing(cli, samples, tmp_path):
    (tmp_path / "k").write_bytes((samples.bundle(3).read_bytes() * 2)[:-1])
    assert "cut or corrupt" in cli("unpack", tmp_path / "k", "--output", tmp_path).error
    assert list(contents(tmp_path)) == ["k"]
