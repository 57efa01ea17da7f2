"""The package builds from what is published, and works away from the checkout."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from setuptools import Extension
from torch.utils import cpp_extension

import fmha
from fmha.cli import main
from tests.helpers import ROOT
from tools import toolchain

USE = """
import importlib.metadata, sys, torch, fmha
from fmha.testing import assert_close, make_batch
assert fmha.__file__.startswith(sys.argv[1]), fmha.__file__
assert fmha.__version__ == importlib.metadata.version("fmha"), fmha.__version__
batch = make_batch([3], [20], causal=True)
assert_close(fmha.batch_prefill(*batch.args, **batch.options), *batch.args, **batch.options)
"""


def run(folder, *arguments, **variables):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # for ninja
    environment = os.environ | {"PATH": path} | variables
    result = subprocess.run(
        list(map(str, arguments)), cwd=folder, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def install_and_use(folder, requirement):
    site = folder / "site"
    pip = (
        sys.executable,
        "-m",
        "pip",
        "install",
        "-v",
        "--no-build-isolation",
        "--no-deps",
        "--no-cache-dir",
    )
    output = run(folder, *pip, "--target", site, requirement)
    run(folder, sys.executable, "-c", USE, site, PYTHONPATH=str(site))
    assert "doctor" in run(folder, site / "bin" / "fmha", "--help", PYTHONPATH=str(site))
    return output


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_a_wheel_built_from_the_sdist(tmp_path):
    run(tmp_path, "git", "clone", ROOT, "checkout")
    assert "fmha: built for the CPU" in run(
        tmp_path, sys.executable, "-m", "build", "--no-isolation", "checkout"
    )
    [wheel], [sdist] = tmp_path.glob("checkout/dist/*+*-abi3-*.whl"), tmp_path.glob("checkout/dist/*.tar.gz")
    assert "+" not in sdist.name
    install_and_use(tmp_path, wheel)


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_a_git_url(tmp_path):
    assert "fmha: built for the CPU" in install_and_use(tmp_path, f"git+{ROOT.as_uri()}")


@pytest.fixture
def setup_py(monkeypatch):
    """Its functions, without a build."""
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr("setuptools.setup", lambda **_: None)
    for name in ("hip", "cuda"):
        monkeypatch.setattr(torch.version, name, None)
    monkeypatch.setattr(cpp_extension, "IS_HIP_EXTENSION", False)
    return runpy.run_path("setup.py")


@pytest.mark.parametrize(
    ("listed", "targets"),
    [
        ("8.0;8.6", ["sm_80", "sm_86"]),
        ("7.5 9.0+PTX", ["sm_90a", "compute_90"]),
        ("Hopper,10.0f", ["sm_90a", "sm_100f"]),
    ],
)
def test_cuda_arch_list(setup_py, monkeypatch, capsys, listed, targets):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    assert setup_py["cuda_targets"]() == targets
    assert ("leaving out 7.5" in capsys.readouterr().out) == ("7.5" in listed)


@pytest.mark.parametrize(
    ("vendor", "release", "targets", "local"),
    [
        ("cuda", None, [], "cpu"),
        ("cuda", "13.0", [], "cpu"),
        ("cuda", "12.8", ["sm_80"], "cu128"),
        ("hip", "7.0.51831-a3e329ad8", ["gfx942"], "rocm7.0"),
    ],
)
def test_the_local_version_names_what_was_built(setup_py, monkeypatch, vendor, release, targets, local):
    monkeypatch.setattr(torch.version, vendor, release)
    assert setup_py["version"](targets) == f"{setup_py['RELEASE']}+{local}"


def test_the_package_and_the_command_give_the_version(setup_py, capsys):
    assert fmha.__version__.startswith(f"{setup_py['RELEASE']}+")
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["--version"])
    assert capsys.readouterr().out == f"fmha {fmha.__version__}\n"


def test_rocm_arch_list(setup_py, monkeypatch):
    monkeypatch.setenv("PYTORCH_ROCM_ARCH", "gfx90a;gfx942:xnack-")
    assert setup_py["rocm_targets"]() == ["gfx942:xnack-"]
    monkeypatch.setenv("PYTORCH_ROCM_ARCH", "gfx1100")
    with pytest.raises(SystemExit, match=r"PYTORCH_ROCM_ARCH names gfx1100.*gfx942 and gfx950"):
        setup_py["rocm_targets"]()


@pytest.mark.parametrize(("release", "targets"), [("6.4.1", ["gfx942"]), ("7.0.2", ["gfx942", "gfx950"])])
def test_default_rocm_targets_follow_the_release(setup_py, monkeypatch, release, targets):
    monkeypatch.delenv("PYTORCH_ROCM_ARCH", raising=False)
    monkeypatch.setattr(torch.version, "hip", release)
    assert setup_py["rocm_targets"]() == targets


def test_a_rocm_torch_without_rocm_is_an_error_unless_the_cpu_is_asked_for(setup_py, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(cpp_extension, "ROCM_HOME", None)
    monkeypatch.delenv("FMHA_CPU_ONLY", raising=False)
    with pytest.raises(SystemExit, match="ROCM_HOME"):
        setup_py["extension"]()
    monkeypatch.setenv("FMHA_CPU_ONLY", "1")
    extension, targets = setup_py["extension"]()
    assert targets == []
    assert not [source for source in extension.sources if source.endswith(".cu") or "gpu" in source]


def write_program(path, script):
    path.parent.mkdir(parents=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


@pytest.mark.parametrize(
    ("vendor", "variable", "compiler"), [("cuda", "CUDA_HOME", "nvcc"), ("hip", "ROCM_HOME", "hipcc")]
)
def test_a_toolkit_without_its_compiler_is_named(setup_py, monkeypatch, tmp_path, vendor, variable, compiler):
    monkeypatch.delenv("FMHA_CPU_ONLY", raising=False)
    monkeypatch.setattr(torch.version, vendor, "13.0")
    monkeypatch.setattr(cpp_extension, variable, str(tmp_path))
    with pytest.raises(SystemExit, match=f"no {tmp_path}/bin/{compiler}; set {variable}"):
        setup_py["extension"]()


def test_a_broken_nvcc_is_named_with_its_own_words(setup_py, monkeypatch, tmp_path):
    write_program(tmp_path / "bin" / "nvcc", "echo moved away >&2; exit 1")
    monkeypatch.setattr(cpp_extension, "CUDA_HOME", str(tmp_path))
    with pytest.raises(SystemExit, match="check CUDA_HOME\nmoved away"):
        setup_py["nvcc_library_folders"]()


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        ("true", ["-mllvm", "-amdgpu-mfma-vgpr-form"]),
        ('case "$*" in *-amdgpu-mfma-vgpr-form*) exit 1;; esac', ["-DFMHA_MFMA_RESULTS_IN_AGPRS"]),
    ],
    ids=["knows the option", "lacks it"],
)
def test_the_flags_for_wide_heads_follow_what_hipcc_takes(setup_py, monkeypatch, tmp_path, script, flags):
    write_program(tmp_path / "bin" / "hipcc", script)
    monkeypatch.delenv("FMHA_CPU_ONLY", raising=False)
    monkeypatch.setenv("PYTORCH_ROCM_ARCH", "gfx942")
    monkeypatch.setattr(torch.version, "hip", "7.1")
    monkeypatch.setattr(cpp_extension, "ROCM_HOME", str(tmp_path))
    monkeypatch.setattr(cpp_extension, "CUDAExtension", cpp_extension.CppExtension)
    monkeypatch.setitem(setup_py["extension"].__globals__, "copy_for_hipify", Path)
    extension, _ = setup_py["extension"]()
    assert extension.extra_compile_args["nvcc"][2:-1] == ["--offload-arch=gfx942", *flags]


def test_a_broken_hipcc_is_named_with_its_own_words(setup_py, tmp_path):
    write_program(tmp_path / "bin" / "hipcc", "echo no device library >&2; exit 1")
    with pytest.raises(SystemExit, match="for gfx950; check ROCM_HOME\nno device library"):
        setup_py["hipcc_tuning"](tmp_path / "bin" / "hipcc", "gfx950")


def test_a_toolkit_without_its_libraries_is_named_before_anything_compiles(setup_py, monkeypatch, tmp_path):
    monkeypatch.setattr(cpp_extension, "CUDA_HOME", str(tmp_path))
    library = Extension("fmha._C", [], library_dirs=[str(tmp_path)], libraries=["no_such_cudart"])
    with pytest.raises(SystemExit, match=f"(?s)no_such_cudart.*toolkit in {tmp_path}; set CUDA_HOME"):
        setup_py["require_gpu_libraries"](library)


@pytest.mark.slow
def test_the_libraries_are_found_behind_a_wrapper_script(setup_py, monkeypatch, tmp_path):
    write_program(tmp_path / "bin" / "nvcc", f'exec {toolchain.cuda_home()}/bin/nvcc "$@"')
    monkeypatch.setattr(cpp_extension, "CUDA_HOME", str(tmp_path))
    folders = setup_py["nvcc_library_folders"]()
    assert any(Path(folder, "libcudart.so").exists() for folder in folders)
    setup_py["require_gpu_libraries"](Extension("fmha._C", [], library_dirs=folders, libraries=["cudart"]))
