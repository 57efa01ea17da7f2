"""Importing this registers `attn_implementation="fmha"` with transformers. See docs/transformers.md."""

from typing import Any, TypeVar

import transformers
from transformers import PreTrainedModel

__all__ = ["NAME", "enable"]


class _Name(str):
    """Pickles as a reference to this module, so a process that loads a config also registers it."""

    def __reduce__(self) -> Any:
        return "NAME"


# It must not contain "flash": models would leave windows, spans and sparse patterns out of their masks.
NAME = _Name("fmha")
OLDEST_VERSION = "5.19"

Model = TypeVar("Model", bound=PreTrainedModel)


def enable(model: Model) -> Model:
    """Switches `model` in place and returns it. `model.set_attn_implementation("sdpa")` switches back."""
    if not _is_supported_version():
        raise RuntimeError(
            f"fmha needs transformers>={OLDEST_VERSION},<6, but {transformers.__version__} is installed"
        )
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"fmha: model must be a transformers PreTrainedModel, got {type(model).__name__}")
    registration.switch(model)
    return model


def release_is_at_least(version: str) -> bool:
    return _release(transformers.__version__) >= _release(version)


def _is_supported_version() -> bool:
    return release_is_at_least(OLDEST_VERSION) and not release_is_at_least("6.0")


def _release(version: str) -> list[int]:
    return [int(number) for number in version.split(".")[:2]]


if _is_supported_version():
    from . import registration

    registration.register()
