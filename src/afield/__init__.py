"""Train image classifiers that keep working on domains they never saw."""

import lazy_loader

# The public names are listed in __init__.pyi. Each is imported on first use, so that
# `import afield` does not import torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
