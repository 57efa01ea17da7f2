"""An interpreter of PTX, written from NVIDIA's "Parallel Thread Execution ISA".

A register holds one value for each lane of a warp. Warps take turns at random, and asynchronous work ends as
late as the manual allows. It shares nothing with tools/emulator, so that each is a check on the other.
"""

from tools.ptx import arithmetic, conversions, matrices, movement, synchronization
from tools.ptx.errors import Fault, UnknownPtx
from tools.ptx.kernel import Kernel, load_kernels
from tools.ptx.memory import Buffer, GlobalMemory

__all__ = ["Buffer", "Fault", "GlobalMemory", "Kernel", "UnknownPtx", "load_kernels"]

# Importing these enters their instructions.
_INSTRUCTION_MODULES = (arithmetic, conversions, matrices, movement, synchronization)
