"""`enable(model)` makes a transformers model attend through fmha. See docs/transformers.md."""

from typing import TypeVar

import transformers
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

__all__ = ["NAME", "enable"]

# Only to a name that contains "flash" does generate_batch pass lengths in place of a dense mask.
NAME = "fmha_flash"
SUPPORTED_VERSION = "5.27"

Model = TypeVar("Model", bound=PreTrainedModel)


def enable(model: Model) -> Model:
    """Switches `model` in place and returns it. `model.set_attn_implementation("sdpa")` switches back."""
    if not transformers.__version__.startswith(f"{SUPPORTED_VERSION}."):
        raise RuntimeError(
            f"fmha relies on private parts of transformers {SUPPORTED_VERSION}, "
            f"but {transformers.__version__} is installed"
        )
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"fmha: model must be a transformers PreTrainedModel, got {type(model).__name__}")
    parts = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    for part in parts:
        if not (part._supports_flash_attn and part._can_set_attn_implementation()):
            raise NotImplementedError(
                f"fmha does not support {type(part).__name__}: it cannot use a flash-style attention function"
            )

    from . import attention, masks, paged_cache  # only now are the private parts known to exist

    AttentionInterface.register(NAME, attention.attend)
    AttentionMaskInterface.register(NAME, masks.make_mask)
    paged_cache.defer_updates_for(NAME)
    for part in parts:
        # set_attn_implementation would take the name for a flash-attn package, and try to import it.
        part.config._attn_implementation = NAME
    return model
