"""Cut, corrupt and oversized input to `inspect` and `unpack`."""

import os
import random
import struct
import time
import tracemalloc

import pytest
import zstandard

from fmha.code_objects import FormatError, read_code_objects
from tests.cli.conftest import run_with_little_memory
from tests.cli.samples import run_tool

FILES = {
    "cubin": lambda samples: samples.cubin("sm_90a"),
    "hsaco": lambda samples: samples.hsaco("gfx942"),
    "fatbin": lambda samples: samples.fatbin("none"),
    "fatbin-lz4": lambda samples: samples.fatbin("speed"),
    "fatbin-zstd": lambda samples: samples.fatbin("size"),
    "bundle": lambda samples: samples.bundle(None),
    "bundle-zstd": lambda samples: samples.bundle(3),
    "package": lambda samples: samples.package(),
    "object": lambda samples: samples.hip_object(),
    "archive": lambda samples: samples.archive("gnu"),
    "archive-bsd": lambda samples: samples.archive("bsd"),
}


def fatbin(payload, expanded_size, flags=0x8000, entries=1):
    """Entries of an unknown kind, so that any payload is acceptable."""
    header = struct.pack("<H2xIQI8xI8xQQQ", 77, 64, len(payload), len(payload), 80, flags, 0, expanded_size)
    body = (header + payload) * entries
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(body)) + body


def mutate(original, rng):
    data = bytearray(original)
    for _ in range(rng.randint(1, 4)):
        # Headers and tables lie near the two ends.
        near_an_end = rng.choice([rng.randrange(256), -8 - rng.randrange(1500)])
        at = rng.choice([near_an_end, rng.randrange(len(data))]) % (len(data) - 8)
        width = rng.choice([1, 2, 4, 8])
        at -= at % width
        value = rng.choice([0, 1, 256**width - 1, 256**width // 2, rng.randrange(256**width)])
        data[at : at + width] = value.to_bytes(width, "little")
    return data[: rng.randrange(len(data))] if rng.random() < 0.1 else data


@pytest.mark.parametrize("name", FILES)
@pytest.mark.thorough
def test_mutated_file_is_read_or_refused_quickly(samples, tmp_path, name):
    original, path, rng = FILES[name](samples).read_bytes(), tmp_path / "mutant", random.Random(name)
    refusals = []
    for _ in range(200):
        path.write_bytes(mutate(original, rng))
        start = time.process_time()
        try:
            read_code_objects(path, max_bytes=1 << 24)
        except FormatError as error:
            refusals.append(str(error))
        assert time.process_time() - start < 1
    assert refusals
    assert all(message.startswith(f"{path}: ") and message.isprintable() for message in refusals)


@pytest.mark.parametrize("name", FILES)
def test_cut_file_is_refused(cli, samples, tmp_path, name):
    whole, path = FILES[name](samples).read_bytes(), tmp_path / "cut"
    for size in (30, len(whole) // 3, len(whole) - 1):
        path.write_bytes(whole[:size])
        assert cli("inspect", path).error.startswith(f"fmha inspect: {path}: cut or corrupt")


def test_cut_ptx_is_refused(cli, samples, tmp_path):
    whole = samples.ptx("sm_90a").read_bytes()
    for size in (whole.index(b".param"), len(whole) // 2):
        (tmp_path / "cut").write_bytes(whole[:size])
        assert "the PTX ends inside a function" in cli("inspect", tmp_path / "cut").error


def test_things_that_are_no_container(cli, tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "text").write_text("hello")
    os.mkfifo(tmp_path / "pipe")
    causes = {
        "missing": "No such file",
        "empty": "the file is empty",
        "text": "not an ELF",
        "pipe": "not a regular",
    }
    for name, cause in causes.items():
        assert f"{tmp_path / name}: {cause}" in cli("inspect", tmp_path / name).error
        assert f"{tmp_path / name}: {cause}" in cli("unpack", tmp_path / name, "-o", tmp_path / "out").error


def test_compressed_bundle_checksum(cli, samples, tmp_path):
    data = bytearray(samples.bundle(3).read_bytes())
    data[24] ^= 1
    (tmp_path / "k").write_bytes(data)
    assert "checksum" in cli("inspect", tmp_path / "k").error


def test_bundle_entries_may_not_overlap(cli, tmp_path):
    entry = struct.pack("<QQQ", 0, 64, 10) + b"hip-gfx942"
    (tmp_path / "k").write_bytes(b"__CLANG_OFFLOAD_BUNDLE__" + struct.pack("<Q", 2) + entry * 2)
    assert "overlap" in cli("inspect", tmp_path / "k").error


def test_decompression_caps(cli, tmp_path):
    path, size = tmp_path / "k", 2 << 20
    zeros = zstandard.compress(bytes(size))
    path.write_bytes(fatbin(zeros, 1 << 40))
    assert f"expands to {1 << 40} bytes, over the cap of {1 << 30}" in cli("inspect", path).error
    path.write_bytes(fatbin(zeros, 100))
    assert "does not expand to the declared 100 bytes" in cli("inspect", path).error
    path.write_bytes(fatbin(b"\0", 1 << 29, flags=0x2000))
    assert "1 bytes cannot expand" in cli("inspect", path).error
    path.write_bytes(fatbin(zeros, size))
    assert "over the cap" in cli("inspect", path, "--max-mib", 1).error
    assert cli("inspect", path, "--max-mib", 2, "--json").objects[0]["bytes"] == size
    path.write_bytes(fatbin(zeros, size, entries=50))
    assert "together expand past the cap" in cli("inspect", path, "--max-mib", 2).error


def test_a_huge_file_is_not_read_whole(samples, tmp_path):
    path = tmp_path / "padded"
    path.write_bytes(samples.hip_object().read_bytes())
    os.truncate(path, 8 << 30)
    tracemalloc.start()
    try:
        assert len(read_code_objects(path)) == 3
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


def test_sections_may_not_all_share_one_long_name(cli, tmp_path):
    count, names = 2000, b"x" * 100_000 + b"\0"
    header = struct.pack("<4sBB10xHH20xQ10xHHH", b"\x7fELF", 2, 1, 1, 62, 64, 64, count, 0)
    section = struct.pack("<4xI16xQQ24x", 3, 64 + 64 * count, len(names))
    (tmp_path / "k").write_bytes(header + section * count + names)
    assert "a section name overlaps many others" in cli("inspect", tmp_path / "k").error


def test_a_cut_archive_member_is_named(cli, samples, tmp_path):
    (tmp_path / "cut.o").write_bytes(samples.hip_object().read_bytes()[:-1])
    run_tool("llvm-ar", "rcS", "--format=gnu", "lib.a", "cut.o", cwd=tmp_path)
    assert cli("inspect", tmp_path / "lib.a").error.endswith("in the member cut.o")


@pytest.mark.thorough
def test_running_out_of_memory_is_one_line(tmp_path):
    path, size = tmp_path / "k", 128 << 20
    path.write_bytes(fatbin(zstandard.compress(bytes(size)), size))
    done = run_with_little_memory(64 << 20, "inspect", path)
    assert (done.returncode, done.stderr) == (2, f"fmha inspect: out of memory (while reading {path})\n")
