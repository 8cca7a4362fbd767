"""What one process trains and evaluates on: the whole graph, or its share of each mini-batch."""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torch_geometric.data import HeteroData
from torch_geometric.loader import NeighborLoader
from torch_geometric.typing import WITH_PYG_LIB, WITH_TORCH_SPARSE

from pyg_hetero_ext.checks import check_positive
from pyg_hetero_ext.experiments.datasets import is_entity_graph
from pyg_hetero_ext.experiments.task import Task
from pyg_hetero_ext.transforms import AddLayerPlans


class Batch(NamedTuple):
    """``rows`` of the target type are scored, and are the full graph's ``nodes``.

    ``size`` counts those of all processes.
    """

    data: HeteroData
    rows: Tensor
    nodes: Tensor
    size: int


def rank_and_world() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


class FullGraph:
    is_shared = False

    def __init__(self, task: Task, device: torch.device) -> None:
        self.data = copy.copy(task.data).to(device)

    def __call__(
        self, nodes: Tensor, batch_order: torch.Generator | None = None
    ) -> Iterator[Batch]:
        yield Batch(self.data, nodes, nodes, nodes.numel())


class _Subgraphs(Dataset):
    """Maps seed nodes and a random seed to a sampled batch with its plans, in any process."""

    def __init__(self, task: Task, fanout: list[int]) -> None:
        plan = AddLayerPlans(len(fanout))
        self.sample = NeighborLoader(task.data, fanout, input_nodes=task.target, transform=plan)

    def __getitem__(self, request: tuple[list[int], int]) -> HeteroData:
        nodes, seed = request
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # As in a worker. On several, pyg-lib's sampler does not repeat.
        try:
            with torch.random.fork_rng(devices=[]):  # Dropout must not notice who samples.
                torch.default_generator.manual_seed(seed)
                return self.sample(nodes)
        finally:
            torch.set_num_threads(threads)


def _unchanged(data: Any) -> Any:
    return data


class MiniBatches:
    """Every process draws the same batches of seed nodes, and samples around its share.

    The workers last from one pass to the next, so a new pass ends the one before.
    """

    is_shared = True

    def __init__(
        self,
        task: Task,
        device: torch.device,
        batch_size: int,
        fanout: list[int],
        num_workers: int = 0,
    ) -> None:
        check_positive("batch_size", batch_size)
        if is_entity_graph(task):
            raise ValueError(
                f"batch_size cannot be used with {task.name}: its model needs every node"
            )
        if not (WITH_PYG_LIB or WITH_TORCH_SPARSE):
            raise ImportError("Mini-batches need PyG's sampler: install pyg-lib or torch_sparse")
        self.device, self.batch_size = device, batch_size
        self.requests: list[tuple[list[int], int]] = []
        self.loader = DataLoader(
            _Subgraphs(task, fanout),
            batch_size=None,
            sampler=self.requests,
            num_workers=num_workers,
            collate_fn=_unchanged,
            pin_memory=device.type == "cuda",
            generator=torch.Generator(),  # Or starting the workers would draw from torch's own.
            persistent_workers=num_workers > 0,
        )

    def __call__(
        self, nodes: Tensor, batch_order: torch.Generator | None = None
    ) -> Iterator[Batch]:
        rank, world = rank_and_world()
        if batch_order is not None:
            nodes = nodes[torch.randperm(nodes.numel(), generator=batch_order)]
        batches = nodes.split(self.batch_size)
        # A process without seeds still takes the step, or the others would wait for it.
        shares = [seeds[rank::world].tolist() or seeds[:1].tolist() for seeds in batches]
        self.requests[:] = zip(shares, torch.randint(2**31, (len(shares),)).tolist())
        for data, seeds in zip(self.loader, batches):
            own = seeds[rank::world]
            data = data.to(self.device, non_blocking=True)
            yield Batch(data, torch.arange(own.numel()), own, seeds.numel())


Batches = FullGraph | MiniBatches


def make_batches(
    task: Task,
    hops: int,
    device: torch.device,
    batch_size: int | None,
    num_neighbors: int,
    num_workers: int = 0,
) -> Batches:
    if num_workers < 0:
        raise ValueError(f"num_workers must not be negative, got {num_workers}")
    if batch_size is not None:
        return MiniBatches(task, device, batch_size, [num_neighbors] * hops, num_workers)
    if num_workers:
        raise ValueError(f"num_workers={num_workers} needs a batch_size, as workers sample batches")
    return FullGraph(task, device)
