"""Prints tables in which each named row holds figures by column name."""

from tabulate import tabulate

Table = dict[str, dict[str, float]]


def print_table(title: str, table: Table) -> None:
    rows = [{title: name, **figures} for name, figures in table.items()]
    print(f"\n{tabulate(rows, headers='keys', tablefmt='plain', numalign='right')}", flush=True)
