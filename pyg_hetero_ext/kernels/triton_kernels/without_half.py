"""The Triton kernels for GPUs below sm_80, to which operators give float32 for half precision.

Triton uses no tensor cores there. Its float32 matmuls compile well, but those in half precision
either fail to compile or spill kilobytes for each thread.
"""

from pyg_hetero_ext.kernels.triton_kernels import *  # noqa: F403

SUPPORTS_HALF = False
