"""The plugins on versions of vLLM and SGLang that they do not support. Nearly empty modules stand in."""

import enum
import pkgutil
import re
import sys
from types import ModuleType

import pytest

from fmha.integrations import sglang, vllm
from fmha.integrations._versions import version_objection
from tests.helpers import ROOT

VLLM_REGISTRY = "vllm.v1.attention.backends.registry"
SGLANG_REGISTRY = "sglang.srt.layers.attention.attention_registry"


@pytest.fixture
def install(monkeypatch):
    def install(name, **contents):
        module = ModuleType(name)
        vars(module).update(contents)
        monkeypatch.setitem(sys.modules, name, module)

    return install


def load_plugins(engine):
    """Calls every entry point, as the engine would, and returns what they return."""
    targets = re.findall(rf'"(fmha\.integrations\.{engine}:\w+)"', (ROOT / "pyproject.toml").read_text())
    assert targets
    return {pkgutil.resolve_name(target)() for target in targets}


@pytest.mark.parametrize("version", ["0.31.0", "0.34.0+cpu", "0.37.0rc1", "0.360.0", "dev"])
def test_vllm_is_told_only_when_our_name_is_looked_up(install, version):
    backends = enum.Enum("AttentionBackendEnum", ["TRITON_ATTN"])
    install("vllm", __version__=version)
    install(VLLM_REGISTRY, AttentionBackendEnum=backends)
    assert load_plugins("vllm") == {None}
    assert list(backends.__members__) == ["TRITON_ATTN"]
    assert backends["TRITON_ATTN"] is backends.TRITON_ATTN
    with pytest.raises(KeyError):
        backends["ANOTHER"]
    with pytest.raises(RuntimeError, match=re.escape(f"vLLM 0.35 and 0.36, but this is vLLM {version}")):
        backends["FMHA"]


def test_a_vllm_without_that_list_of_back_ends_starts(install):
    install("vllm", __version__="0.10.0")
    assert load_plugins("vllm") == {None}


@pytest.mark.parametrize("flags", ["", "--attention-backend triton --model-path fmha"])
def test_sglang_starts_with_another_back_end(install, monkeypatch, flags):
    install("sglang", __version__="0.5.23")
    monkeypatch.setattr(sys, "argv", ["sglang", *flags.split()])
    assert load_plugins("sglang") == {None}


@pytest.mark.parametrize("flags", ["--attention-backend fmha --port 1", "--decode-attention-backend=fmha"])
def test_sglangs_command_line_is_told(install, monkeypatch, flags):
    install("sglang", __version__="1.0.10")
    monkeypatch.setattr(sys, "argv", ["sglang", *flags.split()])
    with pytest.raises(SystemExit, match=r"SGLang 1\.0\.1, but this is SGLang 1\.0\.10"):
        load_plugins("sglang")


def test_sglangs_scheduler_is_told(install, monkeypatch):
    install("sglang", __version__="0.5.23")
    install(SGLANG_REGISTRY, ATTENTION_BACKENDS=(backends := {}))
    monkeypatch.setattr(sys, "argv", ["script.py"])
    load_plugins("sglang")
    with pytest.raises(RuntimeError, match=r"SGLang 1\.0\.1, but this is SGLang 0\.5\.23"):
        backends["fmha"](None)


@pytest.mark.parametrize("suffix", ["", "+cpu", ".post1"])
@pytest.mark.parametrize(("engine", "plugin"), [("vllm", vllm), ("sglang", sglang)])
def test_the_version_that_the_servers_are_tested_with_is_supported(engine, plugin, suffix):
    pins = (ROOT / "tests" / "engines" / f"{engine}-no-deps.txt").read_text()
    (version,) = re.findall(rf"^{engine}==(.*)", pins, re.M)
    assert version_objection(engine, version + suffix, plugin.VERSIONS) is None
