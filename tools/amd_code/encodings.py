"""Holds a kernel's disassembly to the assembler, which knows what operands an instruction may have."""

import re
import subprocess

from tools import toolchain
from tools.machine_code import Instruction

_ENDS = ("s_endpgm", "s_branch")


def invalid_instructions(instructions: list[Instruction], target: str) -> list[str]:
    """Those that do not decode, that the assembler refuses, or that it encodes otherwise."""
    # One word of padding after the kernel's last jump is listed as if it were an instruction.
    if instructions[1:] and instructions[-1].encoding == bytes(4) and instructions[-2].opcode in _ENDS:
        instructions = instructions[:-1]
    # The disassembler writes its own objections as comments, and unknown words as data.
    if marked := [
        each for each in instructions if each.opcode.startswith((".", "<")) or "/*" in each.operands
    ]:
        return [f"{each} does not decode" for each in marked]

    assembler, processor = str(toolchain.find("llvm-mc")), target.partition(":")[0]
    command = [assembler, "-triple=amdgcn-amd-amdhsa", f"-mcpu={processor}", "-show-encoding"]
    source = "".join(f"{each.opcode} {each.operands}\n" for each in instructions)
    result = subprocess.run(command, input=source, text=True, capture_output=True)
    if errors := re.findall(r"^<stdin>:(\d+):\d+: error: (.*)", result.stderr, flags=re.MULTILINE):
        return [f"{instructions[int(line) - 1]} does not assemble: {reason}" for line, reason in errors]
    result.check_returncode()

    listed = re.findall(r"encoding: \[(.*)\]", result.stdout)
    encodings = [bytes(int(byte, 16) for byte in each.split(",")) for each in listed]
    return [
        f"{each} is {each.encoding.hex()}, but assembles to {encoding.hex()}"
        for each, encoding in zip(instructions, encodings, strict=True)
        if encoding != each.encoding
    ]
