"""Differentiable operators. ``segment_matmul`` is the public one."""

# An exported program names its operators, so all must be registered.
from pyg_hetero_ext.ops import attention, edges, linear, lookup, paired, semantic, weighted_sum  # noqa: F401
from pyg_hetero_ext.ops.segment import segment_matmul

__all__ = ["segment_matmul"]
