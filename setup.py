"""Builds fmha's library for the torch that is installed: ROCm, CUDA, or the CPU alone."""

import hashlib
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from setuptools import Extension, setup
from torch.utils import cpp_extension

RELEASE = "0.1.0"
SOURCE_ROOTS = (Path("hip"), Path("torch_ext/csrc"))
GPU_BINDING = "gpu_backend.cpp"
STABLE_ABI = "-DTORCH_TARGET_VERSION=0x020a000000000000"
HOST_FLAGS = ["-std=c++17", "-O3", "-g0", "-fvisibility=hidden", STABLE_ABI]
GPU_FLAGS = ["-std=c++17", "-O3"]

# The first ROCm or CUDA release that compiles each target.
ROCM_TARGETS = {"gfx942": (6, 0), "gfx950": (7, 0)}
CUDA_TARGETS = {"sm_80": (11, 8), "sm_90a": (12, 0), "sm_100f": (12, 9), "sm_120": (12, 8)}
CUDA_NAMES = {"Ampere": "8.0", "Ada": "8.9", "Hopper": "9.0a", "Blackwell": "10.0f;12.0"}


def say(message: str) -> None:
    print(f"fmha: {message}", flush=True)


def keep_supported(variable: str, wanted: list[str], supported: list[str], accepted: str) -> list[str]:
    """Container images preset long lists for torch itself, so other targets are named and left out."""
    if not supported:
        raise SystemExit(f"fmha: {variable} names {', '.join(wanted)}, but fmha has kernels for {accepted}")
    for target in wanted:
        if target not in supported:
            say(f"leaving out {target} from {variable}: fmha has kernels for {accepted}")
    return supported


def default_targets(first_releases: dict[str, tuple[int, int]], release: tuple[int, ...]) -> list[str]:
    for target, first in first_releases.items():
        if release < first:
            say(f"leaving out {target}, which needs toolkit {first[0]}.{first[1]} or later")
    return [target for target, first in first_releases.items() if release >= first]


def split_list(text: str) -> list[str]:
    return list(dict.fromkeys(re.findall(r"[^;,\s]+", text)))


def rocm_targets() -> list[str]:
    wanted = split_list(os.environ.get("PYTORCH_ROCM_ARCH", ""))
    if not wanted:
        return default_targets(ROCM_TARGETS, tuple(map(int, str(torch.version.hip).split(".")[:2])))
    supported = [target for target in wanted if target.split(":")[0] in ROCM_TARGETS]
    return keep_supported("PYTORCH_ROCM_ARCH", wanted, supported, " and ".join(ROCM_TARGETS))


def toolkit_compiler(variable: str, home: str | None, name: str) -> Path:
    compiler = Path(str(home), "bin", name)
    if not os.access(compiler, os.X_OK):
        raise SystemExit(
            f"fmha: there is no {compiler}; set {variable} to the toolkit's folder, or FMHA_CPU_ONLY=1"
        )
    return compiler


def compile_nothing(hipcc: Path, flags: list[str]) -> subprocess.CompletedProcess[str]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "empty.hip").touch()
        command = [str(hipcc), *flags, "--cuda-device-only", "-c", f"{folder}/empty.hip"]
        return subprocess.run([*command, "-o", f"{folder}/empty.o"], text=True, capture_output=True)


def hipcc_tuning(hipcc: Path, target: str) -> list[str]:
    """At D = 256, LLVM keeps the products' results in AGPRs and copies them about, unless it is told not to.
    ROCm 7.2 can be told and 7.1 cannot, but hipcc need not be of torch's release, so this tries it."""
    plain, flags = [f"--offload-arch={target}"], ["-mllvm", "-amdgpu-mfma-vgpr-form"]
    if compile_nothing(hipcc, [*plain, *flags]).returncode == 0:
        return flags
    if (result := compile_nothing(hipcc, plain)).returncode != 0:
        raise SystemExit(f"fmha: {hipcc} does not compile for {target}; check ROCM_HOME\n{result.stderr}")
    say(f"this hipcc lacks {flags[1]}, so head sizes above 128 take more instructions than under ROCm 7.2")
    return ["-DFMHA_MFMA_RESULTS_IN_AGPRS"]


def nvcc(*arguments: str) -> str:
    command = [str(toolkit_compiler("CUDA_HOME", cpp_extension.CUDA_HOME, "nvcc")), *arguments]
    result = subprocess.run(command, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    if result.returncode != 0:
        raise SystemExit(f"fmha: `{shlex.join(command)}` fails; check CUDA_HOME\n{result.stdout}")
    return result.stdout


def nvcc_library_folders() -> list[str]:
    """torch takes CUDA_HOME from where nvcc lies, which for a wrapper script or a link is not the toolkit."""
    settings = re.findall(r"^#\$ LIBRARIES=(.*)", nvcc("--dryrun", "-c", "empty.cu"), re.MULTILINE)
    return [flag.removeprefix("-L") for flag in shlex.split(" ".join(settings)) if flag.startswith("-L")]


def require_gpu_libraries(library: Extension) -> None:
    """Links nothing against them now, since the real link comes only after minutes of compiling."""
    variable = "ROCM_HOME" if torch.version.hip else "CUDA_HOME"
    flags = [*(f"-L{folder}" for folder in library.library_dirs), *(f"-l{n}" for n in library.libraries)]
    linker = shlex.split(f"{cpp_extension.get_cxx_compiler()} {os.environ.get('LDFLAGS', '')}")
    with tempfile.TemporaryDirectory() as folder:
        command = [*linker, "-shared", *flags, "-o", f"{folder}/empty.so"]
        result = subprocess.run(command, text=True, capture_output=True)
    if result.returncode != 0:
        raise SystemExit(
            f"{result.stderr}fmha: cannot link with the toolkit in {getattr(cpp_extension, variable)}; "
            f"set {variable} to the folder that holds its bin and lib, or FMHA_CPU_ONLY=1"
        )


def cuda_targets() -> list[str]:
    """As `sm_90a` for machine code and `compute_90a` for PTX."""
    text = os.environ.get("TORCH_CUDA_ARCH_LIST", "")
    for name, numbers in CUDA_NAMES.items():
        text = text.replace(name, numbers)
    if not (wanted := split_list(text)):
        release = re.findall(r"release (\d+)\.(\d+)", nvcc("--version"))
        return default_targets(CUDA_TARGETS, tuple(map(int, release[0])))
    supported = [entry for entry in wanted if re.fullmatch(r"([89]|\d\d)\.\d[af]?(\+PTX)?", entry)]
    targets = []
    for entry in keep_supported(
        "TORCH_CUDA_ARCH_LIST", wanted, supported, "compute capability 8.0 and later"
    ):
        number = entry.removesuffix("+PTX").replace(".", "")
        targets.append("sm_90a" if number == "90" else f"sm_{number}")  # the same GPUs, with wgmma
        if entry.endswith("+PTX"):
            targets.append(f"compute_{number}")
    return list(dict.fromkeys(targets))


def source_files(root: Path) -> list[Path]:
    return sorted(path for folder in SOURCE_ROOTS for path in (root / folder).rglob("*") if path.is_file())


def copy_for_hipify() -> Path:
    """hipify writes beside its input, and ROCm builds do not notice a changed header. A copy that is
    named after its contents keeps the checkout clean and the objects fresh."""
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in source_files(Path()))).hexdigest()
    root = Path("build", "hipify", digest[:12])
    if not root.exists():
        shutil.rmtree(root.parent, ignore_errors=True)
    for folder in SOURCE_ROOTS:
        shutil.copytree(folder, root / folder, dirs_exist_ok=True)
    return root


def kernel_instances(targets: list[str], folder: Path) -> list[Path]:
    """A source file for each kernel of the registry that this build holds."""
    registry = runpy.run_path("kernel_registry.py")
    patterns = os.environ.get(registry["FILTER_VARIABLE"], "")
    try:
        configs = registry["choose"](registry["read"](SOURCE_ROOTS[0]), targets, patterns)
    except ValueError as error:
        raise SystemExit(f"fmha: {error}") from None
    if patterns:
        say(f"of the attention kernels, FMHA_KERNELS leaves {', '.join(c.name for c in configs) or 'none'}")
    return registry["write_instances"](configs, folder)


def sanitizer_flags() -> list[str]:
    """For ci/sanitize. They instrument the host code alone."""
    if not (checks := os.environ.get("FMHA_SANITIZE")):
        return []
    return [f"-fsanitize={checks}", "-fno-sanitize-recover=all", "-O1", "-g1"]


def extension() -> tuple[Extension, list[str]]:
    root, targets, gpu_flags, library_folders = Path(), [], [], []
    if os.environ.get("FMHA_CPU_ONLY") == "1":
        say("leaving out the GPU kernels, as FMHA_CPU_ONLY asks")
    elif torch.version.hip:
        if cpp_extension.ROCM_HOME is None:
            raise SystemExit("fmha: ROCm was not found for this ROCm torch; set ROCM_HOME or FMHA_CPU_ONLY=1")
        hipcc = toolkit_compiler("ROCM_HOME", cpp_extension.ROCM_HOME, "hipcc")
        root, targets = copy_for_hipify(), rocm_targets()
        gpu_flags = [*(f"--offload-arch={target}" for target in targets), *hipcc_tuning(hipcc, targets[0])]
    elif torch.version.cuda and cpp_extension.CUDA_HOME:
        targets, library_folders = cuda_targets(), nvcc_library_folders()
        gpu_flags = [f"-gencode=arch=compute_{target.split('_')[1]},code={target}" for target in targets]
    elif torch.version.cuda:
        # PyPI's default torch is a CUDA build, also on machines that will never have a GPU.
        if os.environ.get("TORCH_CUDA_ARCH_LIST"):
            raise SystemExit("fmha: TORCH_CUDA_ARCH_LIST is set, but nvcc was not found; set CUDA_HOME")
        say("this torch is built for CUDA, but nvcc was not found; set CUDA_HOME to build the GPU kernels")

    # The ROCm copy also holds what hipify wrote last time, so the names come from the checkout.
    files = source_files(Path())
    sources = [
        str(root / path)
        for path in files
        if path.suffix in (".cpp", ".cu")
        and (targets or (path.suffix == ".cpp" and path.name != GPU_BINDING))
    ]
    if targets:
        sources += map(str, kernel_instances(targets, root / "build" / "instances"))
    built = f'-DFMHA_BUILT_TARGETS="{",".join(targets)}"'
    make_extension = cpp_extension.CUDAExtension if targets else cpp_extension.CppExtension
    return make_extension(
        "fmha._C",
        sources,
        include_dirs=[str((root / folder).resolve()) for folder in SOURCE_ROOTS],
        library_dirs=library_folders,
        libraries=["dl"] if targets else [],
        depends=[str(path) for path in files],
        extra_compile_args={
            "cxx": [*HOST_FLAGS, *sanitizer_flags(), built],
            "nvcc": [*GPU_FLAGS, *gpu_flags, built],
        },
        extra_link_args=sanitizer_flags(),
        py_limited_api=True,
    ), targets


def version(targets: list[str]) -> str:
    """The local part names what was built, as torch's does. A CUDA torch without nvcc still gives +cpu."""
    if not targets:
        return f"{RELEASE}+cpu"
    if torch.version.hip:
        return f"{RELEASE}+rocm{'.'.join(torch.version.hip.split('.')[:2])}"
    return f"{RELEASE}+cu{str(torch.version.cuda).replace('.', '')}"


LIBRARY, TARGETS = extension()
LIBRARY.define_macros.append(("FMHA_VERSION", f'"{version(TARGETS)}"'))  # becomes fmha.__version__


class Build(cpp_extension.BuildExtension):
    def run(self) -> None:
        if TARGETS:
            require_gpu_libraries(LIBRARY)
        # setuptools compares only file times, but the targets may have changed; ninja knows.
        self.force = True
        super().run()
        say(f"built for {', '.join(['the CPU', *TARGETS])} with torch {torch.__version__}")


setup(
    version=RELEASE if "sdist" in sys.argv else version(TARGETS),  # an sdist suits every vendor
    ext_modules=[LIBRARY],
    cmdclass={"build_ext": Build},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
