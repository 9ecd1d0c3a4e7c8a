"""Importing this loads PyTorch, and fails unless it is the release that Stretto was built for."""

import re

import torch

from . import _built

if re.findall(r"\d+", torch.__version__)[:3] != _built.TORCH.split("."):
    raise ImportError(
        f"this Stretto was built for PyTorch {_built.TORCH}, and {torch.__version__} is installed: "
        f"install torch=={_built.TORCH}, or build Stretto again from its source with "
        "`pip install --force-reinstall --no-deps --no-cache-dir`"
    )
