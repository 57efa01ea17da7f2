"""Builds every emulated target now, so that no test's time limit has to cover a build."""

from tools.emulator import TARGETS, emulate, missing_compiler

if reason := missing_compiler():
    print(f"skipping the emulated targets: {reason}")
else:
    for target in TARGETS:
        print(f"building the emulator for {target}, unless it is cached", flush=True)
        emulate(target)
