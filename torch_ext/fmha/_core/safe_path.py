"""Keeps `python -m fmha` from importing from the working directory, where others' files may lie.

Python imports the package, and so torch, before `__main__`. So this runs as the package's first import.
"""

import os
import sys

_is_our_command = sys.argv[:1] == ["-m"] and sys.orig_argv[-len(sys.argv)] in ("fmha", "-mfmha")
if _is_our_command and os.path.isdir(sys.path[0]) and os.path.samefile(sys.path[0], os.curdir):
    del sys.path[0]
