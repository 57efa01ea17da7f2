"""Mutants that no test can tell from the source, and why. That is no licence to remove their code."""

EXPLAINED: dict[str, str] = {}
