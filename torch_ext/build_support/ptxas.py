"""Fails a build in which ptxas has serialised the wgmma instructions of Hopper's kernels."""

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def refusing_serialised_wgmma(objects: Path) -> Iterator[None]:
    """ptxas only mentions that it has made Hopper's kernels slow, and has no option to make that an error.

    A later build would reuse the objects and print no notice. So the log is kept if a build is interrupted,
    and the objects are deleted if it is refused.
    """
    objects.mkdir(parents=True, exist_ok=True)
    with _output_appended_to(log := objects / "compiler.log"):
        yield
    notices = re.findall(r".*(?:wgmma.*serialized|setmaxnreg.*ignored).*", log.read_text(errors="replace"))
    for path in objects.rglob("*wgmma*.o") if notices else ():
        path.unlink()
    log.unlink()
    if notices:
        raise SystemExit(
            f"{notices[0]}\nfmha: this nvcc cannot keep Hopper's wgmma kernels asynchronous. Use CUDA 13.0, "
            "or build without them: TORCH_CUDA_ARCH_LIST=8.9+PTX runs on Hopper too"
        )


@contextmanager
def _output_appended_to(log: Path) -> Iterator[None]:
    """Copies all that this process and its children print into `log`, and still shows it."""
    sys.stdout.flush()
    originals = {stream: os.dup(stream) for stream in (1, 2)}
    with subprocess.Popen(["tee", "-a", log], stdin=subprocess.PIPE) as tee:
        assert tee.stdin
        try:
            for stream in originals:
                os.dup2(tee.stdin.fileno(), stream)
            yield
        finally:
            for stream, original in originals.items():
                os.dup2(original, stream)
                os.close(original)
