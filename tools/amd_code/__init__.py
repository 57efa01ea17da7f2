"""Checks on AMD's machine code, since a compiler can break what the emulator finds sound in the source."""
