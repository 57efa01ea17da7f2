"""Counts each kernel's resources, instructions and traffic, and fails if any is worse than recorded.

Run `python -m tools.cross_compile` first.
"""

import argparse
import json
from pathlib import Path

from tools import emulator
from tools.cross_compile import library_path
from tools.machine_code import read_kernels
from tools.report import compiled, emulated

RECORD = Path(__file__).with_name("recorded.json")
_MORE_IS_BETTER = ("waves", "useful %")

Table = dict[str, dict[str, float]]


def _compiled_table() -> Table:
    libraries = [library_path(target) for target in ("gfx942", "sm_80")]
    if missing := [library for library in libraries if not library.exists()]:
        raise SystemExit(f"{missing[0]} is missing; run `python -m tools.cross_compile` first")
    return dict(
        row for library in libraries for kernel in read_kernels(library) for row in compiled.rows_of(kernel)
    )


_SECTIONS = {
    "compiled": _compiled_table,
    "workloads": lambda: dict(row for target in emulator.TARGETS for row in emulated.workload_rows(target)),
    "banks": lambda: dict(row for target in emulator.TARGETS for row in emulated.bank_rows(target)),
}


def regressions(table: Table, recorded: Table) -> list[str]:
    found = [
        f"{name}: not in both the record and this build" for name in sorted(table.keys() ^ recorded.keys())
    ]
    for name in sorted(table.keys() & recorded.keys()):
        for column, value in table[name].items():
            before = recorded[name][column]
            if value < before if column in _MORE_IS_BETTER else value > before:
                found.append(f"{name}: {column} went from {before:g} to {value:g}")
    return found


def _print(title: str, table: Table) -> None:
    columns = list(dict.fromkeys(column for row in table.values() for column in row))
    width = max(map(len, table))
    print(f"\n{title:{width}}", *columns, sep="  ")
    for name, row in table.items():
        cells = (
            f"{row[column]:{len(column)}g}" if column in row else " " * len(column) for column in columns
        )
        print(f"{name:{width}}", *cells, sep="  ", flush=True)


def _save(record: dict[str, Table]) -> None:
    """A row to a line, for readable diffs."""
    sections = (
        f' "{title}": {{\n'
        + ",\n".join(f'  "{name}": {json.dumps(row)}' for name, row in table.items())
        + "\n }"
        for title, table in record.items()
    )
    RECORD.write_text("{\n" + ",\n".join(sections) + "\n}\n")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.report", description=__doc__)
    parser.add_argument("--only", choices=_SECTIONS, action="append", help="count just this section")
    parser.add_argument("--record", action="store_true", help=f"accept these counts into {RECORD.name}")
    arguments = parser.parse_args()

    record, worse = json.loads(RECORD.read_text()), []
    for title in arguments.only or _SECTIONS:
        table = _SECTIONS[title]()
        _print(title, table)
        worse += regressions(table, record.get(title, {}))
        record[title] = table
    if arguments.record:
        _save(record)
    elif worse:
        raise SystemExit("\n".join(["", *worse, "If that is intended, run this again with --record."]))


if __name__ == "__main__":
    main()
