"""Lists the GPU code in a library, object file or container, with no GPU and no vendor tool.

>>> for code in read_code_objects("libkernels.so"):
...     print(code.target, code.kind, [kernel.registers for kernel in code.kernels])
"""

from fmha.code_objects.binary import DEFAULT_MAX_BYTES, FormatError
from fmha.code_objects.model import UNREAD, CodeObject, Kernel
from fmha.code_objects.reader import iter_code_objects, read_code_objects
from fmha.code_objects.targets import parse_target, serves

__all__ = [
    "DEFAULT_MAX_BYTES",
    "UNREAD",
    "CodeObject",
    "FormatError",
    "Kernel",
    "iter_code_objects",
    "parse_target",
    "read_code_objects",
    "serves",
]
