import pytest
import torch

import fmha
from fmha import _library
from fmha.cli import doctor
from tests.helpers import run_python


def test_healthy_installation(cli):
    outcome = cli("doctor")
    assert outcome.status == 0, outcome.out
    kernel = torch.ops.fmha.describe_backend(torch.empty(0))
    assert all(part in outcome.out for part in (torch.__version__, kernel, "matches the reference"))


def test_wrong_results_fail_the_self_test(cli, monkeypatch):
    right = fmha.batch_prefill
    monkeypatch.setattr(
        fmha, "batch_prefill", lambda *args, **options: right(*args, **options | {"causal": False})
    )
    outcome = cli("doctor")
    assert (outcome.status, "FAILED: out is wrong" in outcome.out) == (1, True)


def test_uncovered_gpu_gets_the_operators_own_error(cli, monkeypatch):
    def describe(device):
        if device != "cpu":
            raise RuntimeError("no kernel for this GPU; rebuild like so")
        return "the CPU kernel"

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(doctor, "_device_name", lambda device: f"name of {device}")
    monkeypatch.setattr(doctor, "_describe_backend", describe)
    outcome = cli("doctor")
    assert outcome.status == 1
    assert "FAILED: no kernel for this GPU; rebuild like so" in outcome.out.partition("name of cuda:0")[2]


@pytest.mark.parametrize(("claimed", "status"), [(["gfx942", "gfx950"], 0), (["gfx942", "gfx90a"], 1)])
def test_claimed_targets_are_held_to_the_code(cli, samples, monkeypatch, claimed, status):
    monkeypatch.setattr(_library, "PATH", samples.bundle(3))
    monkeypatch.setattr(doctor, "_built_targets", lambda: claimed)
    outcome = cli("doctor")
    assert "gfx942 hsaco (3 kernels), gfx950 hsaco (3 kernels)" in outcome.out
    assert (outcome.status, "no kernels for gfx90a" in outcome.out) == (status, bool(status))


def test_inspect_defaults_to_our_library(cli):
    objects = cli("inspect", "--json").objects
    assert {code["target"] for code in objects if code["kind"] != "ptx"} == set(doctor._built_targets())
    assert str(_library.PATH) in cli("inspect").out


def test_import_loads_none_of_the_tools():
    loaded = run_python("-c", "import sys, fmha; print(*sys.modules)").stdout.split()
    tools = (
        "fmha.cli",
        "fmha.code_objects",
        "fmha.testing",
        "fmha._capture",
        "elftools",
        "safetensors",
        "msgpack",
    )
    assert "fmha" in loaded
    assert [name for name in loaded if name.startswith(tools)] == []
