"""FMHA_CAPTURE=DIR: saves each call before it runs, so that the one that kills a server is on disk."""

import os
import secrets
import threading
import time
import warnings
from collections import deque
from pathlib import Path
from typing import Any

import torch

from fmha._core.no_grad import COMMON_PREFILL, TRY_DENSE, no_grad_name
from fmha._utils.errors import one_line

from .cases import save_case

DEFAULT_KEEP = 4
_NAMES = ("batch_prefill", "batch_prefill_out")
_OPERATORS = (*_NAMES, *map(no_grad_name, _NAMES), COMMON_PREFILL)
# Every call passes this key, even under inference_mode, and only after tracing and dispatch modes.
_KEY = torch.DispatchKey.BackendSelect

_library: torch.library.Library | None = None


class _Recorder:
    """Keeps the last few cases of one process. It never deletes those of another, which may have crashed."""

    def __init__(self, directory: Path, keep: int) -> None:
        self._directory, self._keep = directory, keep
        self._start_series()
        os.register_at_fork(after_in_child=self._start_series)

    def _start_series(self) -> None:
        # Containers that share a folder can also share a process id and a start time.
        self._series = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}-{secrets.token_hex(2)}"
        self._calls = 0
        self._kept: deque[Path] = deque()
        self._lock = threading.Lock()

    def save(self, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        with self._lock:
            self._calls += 1
            path = self._directory / f"case-{self._series}-{self._calls:09}.safetensors"
            try:
                save_case(path, *args, **options)
                self._kept.append(path)
                if len(self._kept) > self._keep:
                    self._kept.popleft().unlink(missing_ok=True)
            except Exception as error:  # a full disk must not take the server down
                cause = getattr(error, "strerror", None) or one_line(error)  # the same for every call
                warnings.warn(
                    f"FMHA_CAPTURE could not save a call in {self._directory}: {cause}", stacklevel=1
                )


def install(directory: str | os.PathLike[str]) -> None:
    """Starts saving calls in `directory`. The operators must be registered already."""
    global _library
    keep = os.environ.get("FMHA_CAPTURE_KEEP") or str(DEFAULT_KEEP)
    if not keep.isdecimal() or int(keep) == 0:
        raise ValueError(f"FMHA_CAPTURE_KEEP is {keep!r}; it must be a positive whole number")
    folder = Path(directory).expanduser().absolute()  # the engine may change its working directory
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise ValueError(f"FMHA_CAPTURE: cannot make the folder {folder}: {error.strerror}") from None
    recorder = _Recorder(folder, int(keep))
    uninstall()
    _library = torch.library.Library("fmha", "IMPL")
    for name in _OPERATORS:
        operator = getattr(torch.ops.fmha, name).default
        _library.impl(name, _saving_kernel(operator, recorder), _KEY.name, with_keyset=True)
    _library.impl(TRY_DENSE, lambda *_: None, _KEY.name)  # its callers then use `batch_prefill`


def uninstall() -> None:
    global _library
    _library = None  # a library takes its kernels with it


def _saving_kernel(operator: Any, recorder: _Recorder) -> Any:
    @torch.compiler.disable  # or Dynamo would trace it when compiled code falls back to eager
    def kernel(keys: torch.DispatchKeySet, *args: Any, **options: Any) -> Any:
        if _is_graph_capture(args[0]):
            # Reading the tensors would wait for the device, which ends the graph's capture with an error.
            warnings.warn(
                "FMHA_CAPTURE cannot see calls inside a GPU graph; run the engine eagerly", stacklevel=1
            )
        elif not keys.has(torch.DispatchKey.Meta):  # fake tensors come this way too
            recorder.save(args, options)
        return operator.redispatch(keys.remove(_KEY), *args, **options)

    return kernel


def _is_graph_capture(q: torch.Tensor) -> bool:
    """Whether a CUDA graph or HIP graph is being captured."""
    if not q.is_cuda:
        return False
    with torch.cuda.device(q.device):
        return torch.cuda.is_current_stream_capturing()
