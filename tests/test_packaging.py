"""The package builds from what is published, and works away from the checkout."""

import os
import runpy
import shutil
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
from tools.registry import configs_for
from torch_ext.build_support import cuda, ptxas, rocm, sources, toolkit
from torch_ext.build_support.extension import local_version, make_extension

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


@pytest.fixture(autouse=True)
def cpu_torch(monkeypatch):
    """Makes any torch look like a CPU build, in the folder from which a build runs."""
    monkeypatch.chdir(ROOT)
    for name in ("hip", "cuda"):
        monkeypatch.setattr(torch.version, name, None)
    monkeypatch.setattr(cpp_extension, "IS_HIP_EXTENSION", False)


@pytest.mark.slow
def test_the_sdist_holds_what_the_build_needs_and_the_wheel_only_the_package(tmp_path):
    ignored = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "*.so", "docs", "tests")
    checkout = shutil.copytree(ROOT, tmp_path / "checkout", ignore=ignored)
    (checkout / "hip" / "stale.pyc").touch()
    run(checkout, sys.executable, "-m", "build", "--no-isolation", "--sdist", FMHA_CPU_ONLY="1")
    run(tmp_path, "tar", "xf", *checkout.glob("dist/*.tar.gz"))
    [unpacked] = tmp_path.glob("fmha-*")
    assert not list(unpacked.rglob("*.pyc"))
    assert (unpacked / sources.REGISTRY_SCRIPT).exists()
    run(unpacked, sys.executable, "setup.py", "build_py", "--build-lib", "lib", FMHA_CPU_ONLY="1")
    assert [path.name for path in (unpacked / "lib").iterdir()] == ["fmha"]


def test_only_native_files_count_as_sources(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    native = [Path("hip/a.h"), Path("hip/b.cu"), Path("torch_ext/csrc/c.cpp")]
    for path in (*native, Path("hip/script.py"), Path("hip/__pycache__/script.pyc")):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(path.name)
    assert sources.native_files() == native


@pytest.mark.thorough
def test_an_edit_rebuilds_only_its_own_kernels(monkeypatch, tmp_path):
    """ninja compiles a source again if the file is newer, and on ROCm for no other reason."""
    shutil.copytree(ROOT / "hip", tmp_path / "hip")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FMHA_KERNELS", raising=False)
    gpu = toolkit.GpuBuild(["gfx942"], source_root=Path("copy"))

    def rewritten_after_edit(file, old, new):
        for path in sources.translation_units(gpu):
            os.utime(path, (0, 0))
        text = Path(file).read_text()
        assert old in text
        Path(file).write_text(text.replace(old, new))
        return {path.stem for path in sources.translation_units(gpu) if path.stat().st_mtime > 0}

    entry = rewritten_after_edit(
        "hip/configs/gfx942.h", "DecodeConfig<Gfx942, 64>", "DecodeConfig<Gfx942, 128>"
    )
    assert entry == {"launch", "gfx942_decode_d64_fp16", "gfx942_decode_d64_bf16"}
    family = rewritten_after_edit("hip/kernels/decode/config.h", "kMaxRows = 16", "kMaxRows = 8")
    assert family == {"launch", *(c.name for c in configs_for("gfx942") if c.family == "decode")}


@pytest.mark.parametrize(
    ("listed", "targets"),
    [
        ("8.0;8.6", ["sm_80", "sm_86"]),
        ("7.5 9.0+PTX", ["sm_90a", "compute_90"]),
        ("Hopper,10.0f", ["sm_90a", "sm_100f"]),
    ],
)
def test_cuda_arch_list(monkeypatch, capsys, listed, targets):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    assert cuda.cuda_targets() == targets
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
def test_the_local_version_names_what_was_built(monkeypatch, vendor, release, targets, local):
    monkeypatch.setattr(torch.version, vendor, release)
    assert local_version(targets) == local


def test_the_package_and_the_command_give_the_version(monkeypatch, capsys):
    monkeypatch.setattr("setuptools.setup", lambda **_: None)
    monkeypatch.syspath_prepend(ROOT)  # so that setup.py's change to the path is undone
    names = runpy.run_path("setup.py")
    assert names["VERSION"] == f"{names['RELEASE']}+cpu"
    assert fmha.__version__.startswith(f"{names['RELEASE']}+")
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["--version"])
    assert capsys.readouterr().out == f"fmha {fmha.__version__}\n"


def test_rocm_arch_list(monkeypatch):
    monkeypatch.setenv("PYTORCH_ROCM_ARCH", "gfx90a;gfx942:xnack-")
    assert rocm.rocm_targets((7, 0)) == ["gfx942:xnack-"]
    monkeypatch.setenv("PYTORCH_ROCM_ARCH", "gfx1100")
    with pytest.raises(SystemExit, match=r"PYTORCH_ROCM_ARCH names gfx1100.*gfx942 and gfx950"):
        rocm.rocm_targets((7, 0))


@pytest.mark.parametrize("listed", ["", "gfx942;gfx950"])
@pytest.mark.parametrize(("release", "targets"), [((6, 4), ["gfx942"]), ((7, 0), ["gfx942", "gfx950"])])
def test_rocm_targets_follow_the_release(monkeypatch, capsys, listed, release, targets):
    monkeypatch.setenv("PYTORCH_ROCM_ARCH", listed)
    assert rocm.rocm_targets(release) == targets
    assert ("gfx950 needs ROCm 7.0" in capsys.readouterr().out) == ("gfx950" not in targets)


@pytest.mark.parametrize(
    ("torch_release", "banner", "listed", "complaint"),
    [
        ("7.0.2", "HIP version: 6.1.40093-bd86f1708", "", "is ROCm 6.1, but gfx942 needs ROCm 6.2 or later"),
        ("6.0.2", "clang version 17.0.0", "gfx942", "is ROCm 6.0, but gfx942 needs ROCm 6.2 or later"),
        ("6.4.4", "HIP version: 6.4.43484-123eb5128", "gfx950", "is ROCm 6.4, but gfx950 needs ROCm 7.0"),
    ],
)
def test_a_rocm_that_is_too_old_is_refused_before_anything_compiles(
    monkeypatch, tmp_path, torch_release, banner, listed, complaint
):
    write_program(tmp_path / "bin" / "hipcc", f'echo "$*" >>{tmp_path}/calls; echo {banner}')
    monkeypatch.delenv("FMHA_CPU_ONLY", raising=False)
    monkeypatch.setenv("PYTORCH_ROCM_ARCH", listed)
    monkeypatch.setattr(torch.version, "hip", torch_release)
    monkeypatch.setattr(cpp_extension, "ROCM_HOME", str(tmp_path))
    with pytest.raises(SystemExit, match=complaint):
        make_extension()
    assert (tmp_path / "calls").read_text() == "--version\n"


@pytest.mark.parametrize(
    ("release", "targets"),
    [
        ("12.6", ["sm_80", "sm_89", "sm_90a", "compute_90"]),
        ("13.0", ["sm_80", "sm_89", "sm_90a", "sm_100f", "sm_120", "compute_90"]),
    ],
)
def test_the_default_cuda_build_has_ada_and_ptx(monkeypatch, tmp_path, release, targets):
    write_program(tmp_path / "bin" / "nvcc", f"echo Cuda compilation tools, release {release}, V{release}.88")
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    monkeypatch.setattr(cpp_extension, "CUDA_HOME", str(tmp_path))
    assert cuda.cuda_targets() == targets


SERIALISED = "ptxas info : (C7510) Potential Performance Loss: wgmma.mma_async instructions are serialized"


def test_serialised_wgmma_is_refused_even_if_that_build_was_interrupted(tmp_path, capfd):
    def build(compiler):
        with ptxas.refusing_serialised_wgmma(tmp_path):
            subprocess.run(compiler, shell=True, cwd=tmp_path, check=True)

    with pytest.raises(subprocess.CalledProcessError):
        build(f"touch sm90a_wgmma_d64_bf16.o launch.o; echo '{SERIALISED}' >&2; exit 1")
    assert SERIALISED in capfd.readouterr().out
    with pytest.raises(SystemExit, match=r"(?s)are serialized.*TORCH_CUDA_ARCH_LIST=8.9\+PTX"):
        build("true")
    build("echo 'ptxas info : Used 168 registers'")
    assert [path.name for path in tmp_path.iterdir()] == ["launch.o"]


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_a_real_build_refuses_serialised_wgmma(tmp_path):
    """With too weak a wait, accumulators are read while their MMAs run. ptxas then serialises those."""
    run(tmp_path, "git", "clone", ROOT, "checkout")
    header = tmp_path / "checkout" / "hip" / "isa" / "hopper.h"
    header.write_text(header.read_text().replace('"n"(kPending)', '"n"(kPending + 1)'))
    with pytest.raises(AssertionError, match="cannot keep Hopper's wgmma kernels asynchronous"):
        run(
            header.parents[2],
            sys.executable,
            "-m",
            "tools.cross_compile",
            "sm_90a",
            FMHA_KERNELS="wgmma_d64_bf16",
        )


def test_a_rocm_torch_without_rocm_is_an_error_unless_the_cpu_is_asked_for(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(cpp_extension, "ROCM_HOME", None)
    monkeypatch.delenv("FMHA_CPU_ONLY", raising=False)
    with pytest.raises(SystemExit, match="ROCM_HOME"):
        make_extension()
    monkeypatch.setenv("FMHA_CPU_ONLY", "1")
    extension, targets = make_extension()
    assert targets == []
    assert not [source for source in extension.sources if source.endswith(".cu") or "gpu" in source]


def test_without_nvcc_only_a_machine_without_a_gpu_gets_a_cpu_build_unasked(monkeypatch):
    for variable in ("FMHA_CPU_ONLY", "TORCH_CUDA_ARCH_LIST"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(cpp_extension, "CUDA_HOME", None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert make_extension()[1] == []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(SystemExit, match=r"nvcc was not found.*FMHA_CPU_ONLY=1"):
        make_extension()
    monkeypatch.setenv("FMHA_CPU_ONLY", "1")
    assert make_extension()[1] == []


def write_program(path, script):
    path.parent.mkdir(parents=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


@pytest.mark.parametrize(
    ("vendor", "variable", "compiler"), [("cuda", "CUDA_HOME", "nvcc"), ("hip", "ROCM_HOME", "hipcc")]
)
def test_a_toolkit_without_its_compiler_is_named(monkeypatch, tmp_path, vendor, variable, compiler):
    monkeypatch.delenv("FMHA_CPU_ONLY", raising=False)
    monkeypatch.setattr(torch.version, vendor, "13.0")
    monkeypatch.setattr(cpp_extension, variable, str(tmp_path))
    with pytest.raises(SystemExit, match=f"no {tmp_path}/bin/{compiler}; set {variable}"):
        make_extension()


def test_a_broken_nvcc_is_named_with_its_own_words(monkeypatch, tmp_path):
    write_program(tmp_path / "bin" / "nvcc", "echo moved away >&2; exit 1")
    monkeypatch.setattr(cpp_extension, "CUDA_HOME", str(tmp_path))
    with pytest.raises(SystemExit, match="check CUDA_HOME\nmoved away"):
        cuda.nvcc_library_folders()


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        ("true", ["-mllvm", "-amdgpu-mfma-vgpr-form"]),
        ('case "$*" in *-amdgpu-mfma-vgpr-form*) exit 1;; esac', ["-DFMHA_MFMA_RESULTS_IN_AGPRS"]),
    ],
    ids=["knows the option", "lacks it"],
)
@pytest.mark.thorough
def test_the_flags_for_wide_heads_follow_what_hipcc_takes(monkeypatch, tmp_path, script, flags):
    write_program(tmp_path / "bin" / "hipcc", script)
    monkeypatch.delenv("FMHA_CPU_ONLY", raising=False)
    monkeypatch.setenv("PYTORCH_ROCM_ARCH", "gfx942")
    monkeypatch.setattr(torch.version, "hip", "7.1")
    monkeypatch.setattr(cpp_extension, "ROCM_HOME", str(tmp_path))
    monkeypatch.setattr(cpp_extension, "CUDAExtension", cpp_extension.CppExtension)
    extension, _ = make_extension()
    assert extension.extra_compile_args["nvcc"][2:-1] == ["--offload-arch=gfx942", *flags]


def test_a_broken_hipcc_is_named_with_its_own_words(tmp_path):
    write_program(tmp_path / "bin" / "hipcc", "echo no device library >&2; exit 1")
    with pytest.raises(SystemExit, match="for gfx950; check ROCM_HOME\nno device library"):
        rocm.hipcc_tuning(tmp_path / "bin" / "hipcc", "gfx950")


def test_a_toolkit_without_its_libraries_is_named_before_anything_compiles(monkeypatch, tmp_path):
    monkeypatch.setattr(cpp_extension, "CUDA_HOME", str(tmp_path))
    library = Extension("fmha._C", [], library_dirs=[str(tmp_path)], libraries=["no_such_cudart"])
    with pytest.raises(SystemExit, match=f"(?s)no_such_cudart.*toolkit in {tmp_path}; set CUDA_HOME"):
        toolkit.require_gpu_libraries(library)


@pytest.mark.slow
def test_the_libraries_are_found_behind_a_wrapper_script(monkeypatch, tmp_path):
    write_program(tmp_path / "bin" / "nvcc", f'exec {toolchain.cuda_home()}/bin/nvcc "$@"')
    monkeypatch.setattr(cpp_extension, "CUDA_HOME", str(tmp_path))
    folders = cuda.nvcc_library_folders()
    assert any(Path(folder, "libcudart.so").exists() for folder in folders)
    toolkit.require_gpu_libraries(Extension("fmha._C", [], library_dirs=folders, libraries=["cudart"]))
