"""Sample files made by the real producers: nvcc, clang, LLVM's packagers and NVIDIA's nvFatbin."""

import ctypes
import functools
import importlib.metadata
import os
import shutil
import subprocess

import pytest

KERNELS = {"plain", "tiled", "spilling"}
NVIDIA_TARGETS = ("sm_80", "sm_90a", "sm_100a", "sm_100f")
AMD_TARGETS = ("gfx942:xnack+", "gfx942:xnack-", "gfx950")

_SOURCE = r"""
#ifdef __HIP__
// All that clang needs of HIP's headers, which take seconds to parse.
struct dim3 { unsigned x, y, z; };
extern "C" int hipLaunchKernel(const void*, dim3, dim3, void**, __SIZE_TYPE__, void*);
#define KERNEL extern "C" __attribute__((global)) void
#define __shared__ __attribute__((shared))
#define FEW_REGISTERS __attribute__((amdgpu_num_vgpr(24)))
#else
#define KERNEL extern "C" __global__ void
#define FEW_REGISTERS __maxnreg__(24)
#endif

KERNEL plain(float* p) { *p += 1; }

KERNEL tiled(float* p, int i, int j) {
  __shared__ float tile[512];
  tile[i] = *p;
  *p = tile[j];
}

KERNEL FEW_REGISTERS spilling(volatile float* p) {
  float held[64];
#pragma unroll
  for (int i = 0; i < 64; ++i) held[i] = p[i];
#pragma unroll
  for (int i = 0; i < 64; ++i) p[63 - i] = held[i];
}
"""


def run_tool(name, *args, cwd=None, env=None):
    """The tool's output. Skips the test if the tool is missing."""
    path = shutil.which(f"{name}-22") or shutil.which(name)
    if path is None:
        pytest.skip(f"needs {name}")
    done = subprocess.run([path, *map(str, args)], cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def _made_once(make):
    """Turns `make(self, path, *args)` into a method that returns the path of the finished file."""

    @functools.cache
    def method(self, *args):
        path = self.folder / "-".join([make.__name__, *map(str, args)]).replace(":", "_")
        make(self, path, *args)
        return path

    return method


class Samples:
    def __init__(self, folder):
        self.folder = folder
        self.source = folder / "kernels.cu"
        self.source.write_text(_SOURCE)

    @_made_once
    def ptx(self, path, target):
        run_tool("nvcc", "-ptx", f"-arch={target}", self.source, "-o", path)

    @_made_once
    def cubin(self, path, target):
        run_tool("nvcc", "-cubin", f"-arch={target}", self.source, "-o", path)

    @_made_once
    def cuda_object(self, path):
        """A cubin for each of NVIDIA_TARGETS, and PTX for sm_80."""
        codes = [
            f"-gencode=arch={target.replace('sm', 'compute')},code={target}" for target in NVIDIA_TARGETS
        ]
        run_tool("nvcc", "-c", *codes, "-gencode=arch=compute_80,code=compute_80", self.source, "-o", path)

    @_made_once
    def cuda_lto_object(self, path):
        run_tool("nvcc", "-dc", "-gencode=arch=compute_90,code=[lto_90,sm_90]", self.source, "-o", path)

    @_made_once
    def fatbin(self, path, mode):
        """A cubin and PTX for sm_90a, in one of nvFatbin's compression modes."""
        images = [(self.cubin("sm_90a"), "90a"), (self.ptx("sm_90a"), "90a")]
        path.write_bytes(nvfatbin(images, "-compress-all", f"-compress-mode={mode}"))

    @_made_once
    def hsaco(self, path, target, *flags):
        self._clang(path, [target], "--offload-device-only", "--no-gpu-bundle-output", *flags)

    @_made_once
    def hip_object(self, path, *flags):
        self._clang(path, AMD_TARGETS, *flags)

    @_made_once
    def bundle(self, path, compressed_version=None):
        """gfx942 and gfx950."""
        images = {target: self.hsaco(target) for target in ("gfx942", "gfx950")}
        make_bundle(path, images, compressed_version)

    @_made_once
    def package(self, path):
        """gfx942 and sm_90a."""
        images = [
            f"--image=file={self.hsaco('gfx942')},triple=amdgcn-amd-amdhsa,arch=gfx942,kind=hip",
            f"--image=file={self.cubin('sm_90a')},triple=nvptx64-nvidia-cuda,arch=sm_90a,kind=cuda",
        ]
        run_tool("llvm-offload-binary", "-o", path, *images)

    @_made_once
    def archive(self, path, archive_format):
        run_tool("llvm-ar", "rc", f"--format={archive_format}", path, self.hip_object())

    def _clang(self, path, targets, *flags):
        flags = ["-x", "hip", "-O2", "-fPIC", "-nogpulib", "-nogpuinc", *flags]
        flags += [f"--offload-arch={target}" for target in targets]
        run_tool("clang++", *flags, "-c", self.source, "-o", path)


def make_bundle(path, images, compressed_version=None):
    """Bundles `{target: file}` with an empty host entry."""
    ids = ["host-x86_64-unknown-linux-gnu-", *(f"hipv4-amdgcn-amd-amdhsa--{target}" for target in images)]
    flags = ["--type=o", f"--targets={','.join(ids)}", f"--output={path}"]
    flags += [f"--input={file}" for file in (os.devnull, *images.values())]
    environment = dict(os.environ)
    if compressed_version:
        flags.append("--compress")
        environment["COMPRESSED_BUNDLE_FORMAT_VERSION"] = str(compressed_version)
    run_tool("clang-offload-bundler", *flags, env=environment)
    return path


def nvfatbin(images, *options):
    """The fatbin that NVIDIA's library makes of (file, arch) pairs, each under a name that is a path."""
    try:
        files = importlib.metadata.files("nvidia-nvfatbin")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("needs nvidia-nvfatbin")
    library = ctypes.CDLL(
        str(next(file.locate() for file in files if file.name.startswith("libnvfatbin.so")))
    )
    handle, size = ctypes.c_void_p(), ctypes.c_size_t()
    flags = (ctypes.c_char_p * len(options))(*map(str.encode, options))
    assert library.nvFatbinCreate(ctypes.byref(handle), flags, ctypes.c_size_t(len(options))) == 0
    for file, arch in images:
        image = file.read_bytes()
        args = handle, image, ctypes.c_size_t(len(image)), arch.encode(), b"../escaped"
        is_cubin = image.startswith(b"\x7fELF")
        assert (library.nvFatbinAddCubin(*args) if is_cubin else library.nvFatbinAddPTX(*args, None)) == 0
    assert library.nvFatbinSize(handle, ctypes.byref(size)) == 0
    contents = ctypes.create_string_buffer(size.value)
    assert library.nvFatbinGet(handle, contents) == 0
    library.nvFatbinDestroy(ctypes.byref(handle))
    return contents.raw
