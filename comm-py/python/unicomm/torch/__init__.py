"""The torch.distributed back end "unicomm", for tensors on the CPU. "cuda:unicomm" also serves CUDA tensors.

`import torch` registers it, so `dist.init_process_group("unicomm")` is all that a program needs. Importing
this module does the same where torch's loading of back ends is turned off.
"""

import os as _os

import torch as _torch

from .. import _autoload, _core
from ._group import ProcessGroup

__all__ = ["ProcessGroup"]

_core.hide_folder(_os.path.dirname(_torch.__file__) + _os.sep)
_autoload.register()
