"""Cutting a layer's arguments to the block that a plan of ``layer_plans`` covers.

A block is a bipartite graph whose destinations are the first rows of its sources.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pyg_hetero_ext.checks import check_shape, check_sparse, check_tensor, label
from pyg_hetero_ext.graph import norms
from pyg_hetero_ext.graph.plan import Hop, Plan
from pyg_hetero_ext.kernels.dense import order_free_dtype, sum_dtype


def hop_of(edges: Any) -> Hop | None:
    """What a plan of ``layer_plans``, or a dict of them, covers; ``None`` for anything else."""
    if isinstance(edges, dict):
        for first in edges.values():
            return first.hop if isinstance(first, Plan) else None
    return edges.hop if isinstance(edges, Plan) else None


def first_rows(name: Any, x: Any, count: int) -> Any:
    """``x[:count]``, if ``x`` is a tensor."""
    if not isinstance(x, Tensor):
        return x
    if x.dim() == 0 or x.size(0) < count:
        raise ValueError(
            f"{label(name)} has the shape {list(x.shape)}, but the plan needs its first {count} "
            "rows: give each layer its own plan, in order"
        )
    if x.layout == torch.strided:
        return x[:count]
    check_sparse(name, x)
    return x.to_sparse_coo().index_select(0, torch.arange(count, device=x.device))


def destinations(name: str, values: Mapping[Any, Any], rows: Mapping[Any, int]) -> dict[Any, Any]:
    """The first ``rows`` of a node-level dict; the other types are left out."""
    return {k: first_rows((name, k), value, rows[k]) for k, value in values.items() if k in rows}


def bipartite(x: Any, plan: Plan) -> tuple[Any, Any]:
    """One layer's ``x``, a tensor or a pair, as the sources and the block's destinations."""
    x_src, x_dst = x if isinstance(x, (tuple, list)) else (x, x)
    assert plan.hop is not None
    if None not in plan.hop.rows:  # One edge type's, whose caller has cut the destinations.
        if x_dst is x_src:
            raise ValueError("A layer with one set of nodes needs layer_plans of one edge index")
        return x_src, x_dst
    return x_src, first_rows("x", x_dst, plan.hop.rows[None])


def whole_edges(plan: Plan) -> Tensor:
    """[2 or 3, edges]: the whole batch's edges of the plan's relation, and perhaps their types."""
    assert plan.hop is not None
    start, stop = plan.hop.spans[plan.position]
    return plan.hop.whole[:, start:stop].long()


def kept_rows(name: Any, values: Any, plan: Plan) -> Any:
    """The rows of the plan's edges, from ``values`` for all edges of its relation; or ``None``."""
    if values is None:
        return None
    assert plan.hop is not None
    (start, stop), starts, at = plan.hop.spans[plan.position], plan.sorted.starts, plan.position
    check_tensor(name, values, plan.edge_index.device)
    check_shape(f"{label(name)}, which is passed whole,", values, stop - start, *values.shape[1:])
    return values.index_select(0, plan.hop.kept[starts[at] : starts[at + 1]])


def whole_symmetric(plan: Plan, weight: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The plan's coefficients under ``"sym"``, from the degrees of the whole batch."""
    assert plan.hop is not None
    edges, slots = whole_edges(plan), plan.hop.bound
    if edges.size(0) == 3:  # Numbering the (relation, node) pairs spares a row for each.
        keys = edges[:2] + edges[2] * slots
        edges, slots = torch.searchsorted(keys.sort().values, keys), edges.size(1)
    wide = order_free_dtype(edges.device)
    weight = torch.ones_like(edges[0], dtype=wide) if weight is None else weight.to(wide)
    scales = norms.symmetric(*[weight.new_zeros(slots).index_add(0, end, weight) for end in edges])
    assert scales.src is not None and scales.dst is not None
    src, dst = kept_rows("edge_index", edges.t(), plan).unbind(1)
    return (scales.src[src] * scales.dst[dst]).to(sum_dtype(dtype))
