"""On a version of SGLang that we do not support, where no hook or import of its internals is safe."""

import re
import sys
from typing import Any, NoReturn

from . import NAME


def object_if_asked(reason: str) -> None:
    # The command line is parsed next, and would only call our name an invalid choice.
    if re.search(rf"attention-backend[= ]{NAME}(\s|$)", " ".join(sys.argv[1:])):
        raise SystemExit(reason)  # SGLang would log an `Exception` and go on

    def create_backend(*args: Any, **options: Any) -> NoReturn:
        raise RuntimeError(reason)

    # `Engine(attention_backend=...)` takes any name, until a scheduler looks it up here.
    registry = sys.modules.get("sglang.srt.layers.attention.attention_registry")
    getattr(registry, "ATTENTION_BACKENDS", {})[NAME] = create_backend
