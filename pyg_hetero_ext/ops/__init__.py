"""Differentiable operators. ``segment_matmul`` is the public one."""

from pyg_hetero_ext.ops.segment import segment_matmul

__all__ = ["segment_matmul"]
