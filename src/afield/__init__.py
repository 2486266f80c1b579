"""Train image classifiers that keep working on domains they never saw."""

import lazy_loader

from afield.errors import needing_extras as _needing_extras

# The public names are listed in __init__.pyi. Each is imported on first use, so that
# `import afield` does not import torch.
_import, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    with _needing_extras(f"afield.{name}"):
        return _import(name)
