"""What one process trains and evaluates on: the whole graph, or its share of each mini-batch."""

import copy
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch_geometric.data import HeteroData
from torch_geometric.loader import NeighborLoader
from torch_geometric.typing import WITH_PYG_LIB, WITH_TORCH_SPARSE

from pyg_hetero_ext.checks import check_positive
from pyg_hetero_ext.experiments.datasets import Task


class Batch(NamedTuple):
    """``rows`` of the target type are scored; ``size`` counts those of all processes."""

    data: HeteroData
    rows: Tensor
    size: int


def rank_and_world() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


class FullGraph:
    def __init__(self, task: Task, device: torch.device) -> None:
        self.data = copy.copy(task.data).to(device)

    def __call__(
        self, nodes: Tensor, batch_order: torch.Generator | None = None
    ) -> Iterator[Batch]:
        yield Batch(self.data, nodes, nodes.numel())


class MiniBatches:
    """Every process draws the same batches of seed nodes, and samples around its share."""

    def __init__(
        self, task: Task, device: torch.device, batch_size: int, fanout: list[int]
    ) -> None:
        check_positive("batch_size", batch_size)
        if task.target == "entity":
            raise ValueError(
                f"batch_size cannot be used with {task.name}: its model needs every node"
            )
        if not (WITH_PYG_LIB or WITH_TORCH_SPARSE):
            raise ImportError("Mini-batches need PyG's sampler: install pyg-lib or torch_sparse")
        self.sample = NeighborLoader(task.data, fanout, input_nodes=task.target)
        self.device, self.batch_size = device, batch_size

    def __call__(
        self, nodes: Tensor, batch_order: torch.Generator | None = None
    ) -> Iterator[Batch]:
        rank, world = rank_and_world()
        if batch_order is not None:
            nodes = nodes[torch.randperm(nodes.numel(), generator=batch_order)]
        for seeds in nodes.split(self.batch_size):
            own = seeds[rank::world]
            # A process without seeds still takes the step, or the others would wait for it.
            data = self.sample(own if own.numel() else seeds[:1]).to(self.device)
            yield Batch(data, torch.arange(own.numel()), seeds.numel())
