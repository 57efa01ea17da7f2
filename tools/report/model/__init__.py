"""A model of how one CU of gfx942 or gfx950 issues a kernel's main loop. See docs/internals/amd.md.

It ranks schedules. Its figures are not speeds.
"""
