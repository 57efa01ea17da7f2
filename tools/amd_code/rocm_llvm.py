"""A `hipcc`, for device code alone, whose optimiser and code generator are those of a ROCm release.

AMD's wheel rocm-llvm-python holds these behind LLVM's C API, but no front end. So a clang that is no
newer makes unoptimised bitcode, and this does the rest as clang would at -O3.

Usage: python -m tools.amd_code.rocm_llvm LIBROCMLLVM CLANG [arguments of hipcc]
"""

import argparse
import ctypes
import re
import subprocess
import sys
import tempfile
from ctypes import byref, c_char_p, c_void_p
from pathlib import Path
from typing import Any

from tools import toolchain

_TRIPLE = b"amdgcn-amd-amdhsa"
_AGGRESSIVE, _POSITION_INDEPENDENT, _DEFAULT_CODE_MODEL, _OBJECT_FILE = 3, 2, 0, 1
_LIST_OPTIONS = """
import ctypes, sys
arguments = (ctypes.c_char_p * 2)(b"llvm", b"--help-list-hidden")
ctypes.CDLL(sys.argv[1]).LLVMParseCommandLineOptions(2, arguments, b"")
"""


class Llvm:
    def __init__(self, library: str, options: list[str]) -> None:
        # The C API hides its errors, where clang refuses an unknown option. The listing ends its process.
        listing = subprocess.check_output([sys.executable, "-c", _LIST_OPTIONS, library], text=True)
        known = re.findall(r"^\s+-+([\w-]+)", listing, flags=re.MULTILINE)
        if unknown := [each for each in options if each.lstrip("-").partition("=")[0] not in known]:
            raise SystemExit(f"{library} does not know the option {unknown[0]}")
        self._library = ctypes.CDLL(library)
        for part in ("TargetInfos", "Targets", "TargetMCs", "AsmPrinters", "AsmParsers"):
            self._call(f"InitializeAll{part}")
        arguments = [b"llvm", *map(str.encode, options)]
        self._call("ParseCommandLineOptions", len(arguments), (c_char_p * len(arguments))(*arguments), b"")

    def _call(self, name: str, *arguments: Any) -> c_void_p:
        function = self._library[f"LLVM{name}"]
        function.restype = c_void_p
        return c_void_p(function(*arguments))

    def _require(self, name: str, *arguments: Any) -> None:
        message = c_char_p()
        if self._library[f"LLVM{name}"](*arguments, byref(message)):
            raise SystemExit(f"LLVM{name}: {(message.value or b'').decode()}")

    def compile(self, bitcode: Path, processor: str, output: Path) -> None:
        buffer, module, target = c_void_p(), c_void_p(), c_void_p()
        self._require("CreateMemoryBufferWithContentsOfFile", bytes(bitcode), byref(buffer))
        self._require("ParseBitcodeInContext", self._call("ContextCreate"), buffer, byref(module))
        self._require("GetTargetFromTriple", _TRIPLE, byref(target))
        settings = (_AGGRESSIVE, _POSITION_INDEPENDENT, _DEFAULT_CODE_MODEL)
        machine = self._call("CreateTargetMachine", target, _TRIPLE, processor.encode(), b"", *settings)

        tuning = self._call("CreatePassBuilderOptions")
        for transformation in ("LoopVectorization", "SLPVectorization", "LoopInterleaving", "LoopUnrolling"):
            self._call(f"PassBuilderOptionsSet{transformation}", tuning, 1)
        if error := self._call("RunPasses", module, b"default<O3>", machine, tuning):
            raise SystemExit(ctypes.string_at(self._call("GetErrorMessage", error)).decode())
        self._require("TargetMachineEmitToFile", machine, module, bytes(output), _OBJECT_FILE)


def main() -> None:
    # argparse would take the value of `-mllvm -option` for another option.
    library, clang, *given = "\0".join(sys.argv[1:]).replace("-mllvm\0", "--llvm-option=").split("\0")
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--llvm-option", action="append", default=["-amdgpu-internalize-symbols"])
    parser.add_argument("--offload-arch", required=True)
    parser.add_argument("-o", dest="output", required=True)
    known, others = parser.parse_known_args(given)

    llvm = Llvm(library, known.llvm_option)
    with tempfile.TemporaryDirectory() as folder:
        bitcode, unlinked = Path(folder, "device.bc"), Path(folder, "device.o")
        unoptimised = ["-emit-llvm", "-Xclang", "-disable-llvm-passes", "--no-gpu-bundle-output"]
        front_end = [clang, *others, f"--offload-arch={known.offload_arch}", *unoptimised]
        subprocess.run([*front_end, "-o", bitcode], check=True)
        llvm.compile(bitcode, known.offload_arch, unlinked)
        linker = [str(toolchain.find("ld.lld")), "-shared", "--no-undefined"]
        subprocess.run([*linker, unlinked, "-o", known.output], check=True)


if __name__ == "__main__":
    main()
