"""Which releases of an engine its plugin serves. The engines change their internals in every release."""

import re
from collections.abc import Sequence


def version_objection(engine: str, installed: str, supported: Sequence[str]) -> str | None:
    """Why the plugin cannot serve this version, or None if it can. "0.36" also covers "0.36.1+cpu"."""
    if any(re.match(rf"{re.escape(version)}(?!\d)", installed) for version in supported):
        return None
    return f"fmha's back end supports {engine} {' and '.join(supported)}, but this is {engine} {installed}"
