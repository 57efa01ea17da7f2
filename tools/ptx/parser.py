"""From the text of a PTX module to each kernel's parameters, registers and statements."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from tools.ptx.errors import UnknownPtx

# The first KiB of a block's shared memory is the driver's, so a kernel cannot count on address 0.
SHARED_BASE = 1024
# The addresses of a module's global arrays start here, far above those of the host.
CONSTANTS_BASE = 0x7FFF << 48
SPECIAL_REGISTERS = ("%tid.x", "%ctaid.x")

_ENTRY = re.compile(r"\.entry (\w+)\((.*?)\)(.*?)^\{(.*?)^\}", re.DOTALL | re.MULTILINE)
_CONSTANT = re.compile(r"\.global \.align \d+ \.b8 ([\w$]+)\[(\d+)\] = \{(.*?)\};")
_PARAMETER = re.compile(r"\.param (?:\.align (\d+) )?\.[busf](\d+) (?:\.ptr .* )?(\w+)(?:\[(\d+)\])?")
_PIECE = re.compile(r"\s*([{}]|\.loc\s[^\n]*|[\w$]+:(?!:)|[^;]+;)")
_STATEMENT = re.compile(r"(?:@(!?)(\S+) )?(\S+) ?(.*)")
_DECLARATION = re.compile(r"\.reg \.(?:pred|[busf](\d+)) (.*)")


@dataclass(frozen=True)
class Register:
    name: str
    bits: int  # 8 for a predicate, as numpy stores one


@dataclass(frozen=True)
class Address:
    base: "Operand"
    offset: int


# An integer is an immediate's bits, a symbol's address, or the index of a label's statement. A list is a
# vector, or the two results `d|p`. None is the sink `_`.
Operand = Register | Address | int | list["Operand"] | None


@dataclass
class Statement:
    text: str
    opcode: str
    operands: list[Operand]
    guard: Operand = None
    negated: bool = False


@dataclass
class Entry:
    name: str
    max_threads: int
    constants: bytes  # of its module, from CONSTANTS_BASE on
    parameters: list[slice] = field(default_factory=list)  # their bytes in the parameter space
    registers: list[Register] = field(default_factory=list)
    statements: list[Statement] = field(default_factory=list)


Scopes = list[dict[str, Operand]]  # the innermost comes last


def parse(text: str) -> Iterator[Entry]:
    text = re.sub("//.*", "", text)
    module: dict[str, Operand] = {name: Register(name, 32) for name in SPECIAL_REGISTERS}
    module |= dict.fromkeys(re.findall(r"\.extern \.shared .* (\w+)\[\]", text), SHARED_BASE)
    constants = b""
    for name, size, values in _CONSTANT.findall(text):
        module[name] = CONSTANTS_BASE + len(constants)
        constants += bytes(map(int, values.split(","))).ljust(int(size), b"\0")
    for name, parameters, directives, body in _ENTRY.findall(text):
        threads = re.search(r"\.(?:max|req)ntid (\d+)", directives)
        entry = Entry(name, int(threads[1]) if threads else 1024, constants)
        _parse_body(entry, body, [module | {"_": None}, _parse_parameters(entry, parameters)])
        yield entry


def _parse_parameters(entry: Entry, text: str) -> dict[str, Operand]:
    offsets: dict[str, Operand] = {}
    end = 0
    for alignment, bits, name, count in _PARAMETER.findall(text):
        offsets[name] = start = end + -end % int(alignment or int(bits) // 8)
        end = start + int(bits) // 8 * int(count or 1)
        entry.parameters.append(slice(start, end))
    return offsets


def _parse_body(entry: Entry, body: str, scopes: Scopes) -> None:
    """A label may come after its use, so operands are resolved once all names are known."""
    unresolved: list[tuple[str, Scopes]] = []
    for piece in _PIECE.findall(body):
        text = " ".join(piece.removesuffix(";").split())
        if text == "{":
            scopes = [*scopes, {}]
        elif text == "}":
            scopes = scopes[:-1]
        elif text.endswith(":"):
            scopes[-1][text[:-1]] = len(unresolved)
        elif declaration := _DECLARATION.fullmatch(text):
            for prefix, count in re.findall(r"([%\w]+)(?:<(\d+)>)?", declaration[2]):
                for name in [f"{prefix}{n}" for n in range(int(count))] if count else [prefix]:
                    register = Register(f"{name}#{len(entry.registers)}", int(declaration[1] or 8))
                    entry.registers.append(register)
                    scopes[-1][name] = register
        elif not text.startswith((".loc ", ".pragma ")):
            unresolved.append((text, scopes))
    entry.statements = [_parse_statement(*each) for each in unresolved]


def _parse_statement(text: str, scopes: Scopes) -> Statement:
    [(negated, guard, opcode, operands)] = _STATEMENT.findall(text)[:1]
    try:
        parsed = [
            _parse_operand(each, scopes) for each in re.findall(r"\{.*?\}|[^,{]+", operands.replace(" ", ""))
        ]
        return Statement(
            text, opcode, parsed, _parse_operand(guard, scopes) if guard else None, bool(negated)
        )
    except ValueError:
        raise UnknownPtx(f"the interpreter does not know an operand of `{text}`") from None


def _parse_operand(text: str, scopes: Scopes) -> Operand:
    for scope in reversed(scopes):
        if text in scope:
            return scope[text]
    if text.startswith("["):
        base, _, offset = text[1:-1].partition("+")
        return Address(_parse_operand(base, scopes), int(offset or "0", 0))
    if text.startswith("{") or "|" in text:
        return [_parse_operand(each, scopes) for each in re.split("[,|]", text.strip("{}"))]
    return int(text[2:], 16) if text.startswith(("0f", "0F")) else int(text.removesuffix("U"), 0)
