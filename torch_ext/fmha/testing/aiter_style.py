"""Checks and timers under the names and signatures of `aiter.test_common`, for tests written against it."""

import copy
import functools
import inspect
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")


def checkAllclose(
    a: Tensor,
    b: Tensor,
    rtol: float = 1e-2,
    atol: float = 1e-2,
    tol_err_ratio: float = 0.05,
    msg: str = "",
    printNum: int = 8,
    printLog: bool = True,
) -> float:
    """Returns the share of elements that are not close. Unlike `assert_close`, it does not raise."""
    a, b = torch.broadcast_tensors(a.double(), b.to(a.device).double())
    differs = ~torch.isclose(a, b, rtol=rtol, atol=atol)
    count = int(differs.sum())
    share = count / max(1, differs.numel())
    if printLog:
        verdict = "passed" if count == 0 else "failed" if share > tol_err_ratio else "warning"
        print(f"{msg}[checkAllclose {atol=} {rtol=} {verdict}]")
        if count:
            largest = float((a - b)[differs].abs().max())
            print(f"  {count} of {differs.numel()} elements differ ({share:.1%}), by up to {largest:.6g}")
            for index in map(tuple, differs.nonzero()[:printNum].tolist()):
                print(f"  {list(index)}: {float(a[index]):.6g} against {float(b[index]):.6g}")
    return share


def run_perftest(
    func: Callable[..., Result],
    *args: Any,
    num_iters: int = 101,
    num_warmup: int = 2,
    testGraph: bool = False,
    num_rotate_args: int = 0,
    **kwargs: Any,
) -> tuple[Result, float]:
    """Returns `func`'s last result and its mean time in microseconds.

    Calls are timed with device events if any argument is on a GPU, and `testGraph` then times one replay of
    a graph that holds them all. `num_rotate_args` cycles through that many copies of the arguments, which
    keeps them out of the processor's caches.
    """
    if num_iters < 1:
        raise ValueError(f"num_iters is {num_iters}; it must be at least 1")
    gpus = [x.device for x in (*args, *kwargs.values()) if isinstance(x, Tensor) and x.is_cuda]
    if testGraph and not gpus:
        raise ValueError("testGraph needs an argument on a GPU")
    copies = [copy.deepcopy((args, kwargs)) for _ in range(min(num_rotate_args, num_iters) - 1)]
    rotation = [(args, kwargs), *copies]

    def run_all() -> Result:
        # Counting down ends on the caller's own arguments.
        for i in reversed(range(num_iters)):
            positional, named = rotation[i % len(rotation)]
            result = func(*positional, **named)
        return result

    for _ in range(num_warmup):
        func(*args, **kwargs)
    if gpus:
        with torch.cuda.device(gpus[0]):
            result, seconds = _time_on_gpu(run_all, testGraph)
    else:
        start = time.perf_counter()
        result = run_all()
        seconds = time.perf_counter() - start
    return result, seconds * 1e6 / num_iters


def _time_on_gpu(run: Callable[[], Result], as_graph: bool) -> tuple[Result, float]:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    if as_graph:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = run()
        start.record()
        graph.replay()
    else:
        start.record()
        result = run()
    end.record()
    end.synchronize()
    return result, start.elapsed_time(end) / 1e3


def perftest(
    num_iters: int = 101, num_warmup: int = 2, testGraph: bool = False, num_rotate_args: int = 0
) -> Callable[[Callable[..., Result]], Callable[..., tuple[Result, float]]]:
    """`run_perftest` as a decorator: the function then returns `(result, microseconds)`."""

    def decorate(func: Callable[..., Result]) -> Callable[..., tuple[Result, float]]:
        @functools.wraps(func)
        def timed(*args: Any, **kwargs: Any) -> tuple[Result, float]:
            return run_perftest(
                func,
                *args,
                num_iters=num_iters,
                num_warmup=num_warmup,
                testGraph=testGraph,
                num_rotate_args=num_rotate_args,
                **kwargs,
            )

        return timed

    return decorate


def benchmark() -> Callable[[Callable[..., dict[str, Any] | None]], Callable[..., dict[str, Any]]]:
    """A decorator that merges a call's arguments with the dict it returns, to make one row of a table."""

    def decorate(func: Callable[..., dict[str, Any] | None]) -> Callable[..., dict[str, Any]]:
        @functools.wraps(func)
        def recorded(*args: Any, **kwargs: Any) -> dict[str, Any]:
            call = inspect.signature(func).bind(*args, **kwargs)
            call.apply_defaults()
            return {**call.arguments, **(func(*args, **kwargs) or {})}

        return recorded

    return decorate
