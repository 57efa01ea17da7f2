import importlib.util
import sys

import pytest

from tests.helpers import ROOT

_spec = importlib.util.spec_from_file_location("example_models", ROOT / "examples" / "models.py")
models = sys.modules[_spec.name] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(models)


def require(name):
    """Arguments for `from_pretrained`; skips if the model is neither on disk nor within reach."""
    if models.is_cached(name):
        return dict(local_files_only=True)
    if reason := models.why_unreachable(name):
        pytest.skip(f"the model hub cannot be reached for {name} ({reason})")
    return {}
