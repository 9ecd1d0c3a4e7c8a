"""The native module, and the torch.distributed back end.

They lie outside the package `stretto`, whose import changes how modules are built on the meta
device. A script that only names the back end must not get that.

Importing this loads PyTorch, and fails unless it is the release that Stretto was built for.
"""

import os
import re

import torch

from . import _built

if re.findall(r"\d+", torch.__version__)[:3] != _built.TORCH.split("."):
    raise ImportError(
        f"this Stretto was built for PyTorch {_built.TORCH}, and {torch.__version__} is installed: "
        f"install torch=={_built.TORCH}, or build Stretto again from its source with "
        "`pip install --force-reinstall --no-deps --no-cache-dir`"
    )

from . import _native  # noqa: E402

# NCCL reads this at its first launch, which may be torch.distributed's and come before Stretto's.
# Once a GPU is in use that may be past, and Stretto then orders its collectives by one stream.
_ORDER = "NCCL_LAUNCH_ORDER_IMPLICIT"
if _native.nccl_setting(_ORDER) is None and not torch.cuda.is_initialized():
    os.environ[_ORDER] = "1"
