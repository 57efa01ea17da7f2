"""What `bench` and `explain` share: the options that give a model's shape."""

import argparse
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from fmha.bench.workloads import Shape

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_CACHE_DTYPES = {"fp8": torch.float8_e4m3fn, "fp8-fnuz": torch.float8_e4m3fnuz, "e5m2": torch.float8_e5m2}


def add_shape_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--heads", type=positive, default=32, metavar="N", help="query heads (default: 32)")
    add("--kv-heads", type=positive, default=8, metavar="N", help="(default: 8)")
    add("--head-dim", type=positive, default=128, metavar="N", help="(default: 128)")
    add("--page-size", type=positive, default=16, metavar="N", help="(default: 16)")
    add("--dtype", choices=_DTYPES, default="bf16", help="(default: bf16)")
    add("--cache-dtype", choices=_CACHE_DTYPES, help="E4M3 FN, E4M3 FNUZ or E5M2 (default: as --dtype)")
    add("--no-causal", action="store_true", help="let every row see every key")


def shape_of(args: argparse.Namespace) -> "Shape":
    from fmha.bench.workloads import Shape

    sizes = args.heads, args.kv_heads, args.head_dim, args.page_size
    return Shape(*sizes, _DTYPES[args.dtype], not args.no_causal, _CACHE_DTYPES.get(args.cache_dtype))


def positive(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 2^31 - 1")
    return int(text)
