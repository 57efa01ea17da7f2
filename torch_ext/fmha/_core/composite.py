"""Makes a Python function around `batch_prefill` into one op, for work that a compiler cannot trace."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fmha._core.autograd import functional_kernel
from fmha._core.schema import operator, schema

_registrations = torch.library.Library("fmha", "FRAGMENT")


def define_op(name: str, positional: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """The op takes `positional`, in a schema's syntax, and has `batch_prefill`'s options and results."""
    options_and_results = str(schema(operator("batch_prefill"))).partition("*")[2]
    _registrations.define(f"{name}({positional}, *{options_and_results}")
    _registrations.impl(name, kernel, "CompositeExplicitAutograd")
    _registrations.impl(name, partial(functional_kernel, operator(name)), "Autograd", with_keyset=True)
    torch.library.register_fake(f"fmha::{name}", fake, lib=_registrations)
    return operator(name)
