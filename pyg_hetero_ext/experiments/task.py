"""A graph, and what is to be predicted on it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import HeteroData

from pyg_hetero_ext.checks import check_sparse
from pyg_hetero_ext.experiments.labels import LABEL_KINDS, Labels, read_labels
from pyg_hetero_ext.experiments.splits import (
    DEFAULT_SHARES,
    PARTS,
    check_shares,
    read_mask,
    split_nodes,
)


@dataclass
class Task:
    """Predicting ``data[target].y``. Nothing here or in training changes ``data``.

    Args:
        name: what progress bars and plots call the graph.
        data: the graph. Node types without ``x`` get embeddings.
        target: the node type that has ``y``, with -1 or NaN where it is unknown, and any of
            ``train_mask``, ``val_mask`` and ``test_mask``.
        metapaths: for ``"han-metapaths"``, chains of edge types from the target back to it.
        split: the proportions of a random training, validation and test split of the labelled
            nodes. It replaces the masks, and follows each run's seed.
        label_kind: ``"single"``, ``"multi"`` or ``"real"``; by default ``y`` shows it.
        add_reverse_edges: whether two node types that are joined in one direction only are also
            joined in the other.
    """

    name: str
    data: HeteroData
    target: str
    metapaths: Sequence[Sequence[tuple[str, ...]]] = field(default_factory=list)
    split: Sequence[float] | None = None
    label_kind: str | None = None
    add_reverse_edges: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.data, HeteroData):
            raise TypeError(f"data must be a HeteroData, got {type(self.data).__name__}")
        if self.target not in self.data.node_types:
            raise ValueError(
                f"The target {self.target!r} is not one of the node types {self.data.node_types}"
            )
        if self.label_kind not in (None, *LABEL_KINDS):
            raise ValueError(f"label_kind must be one of {LABEL_KINDS}, got {self.label_kind!r}")
        if self.split is not None:
            check_shares(self.split)

    @property
    def num_classes(self) -> int:
        """The width of a model's output: the number of classes, or of columns in ``y``."""
        return self.labels().width

    def labels(self) -> Labels:
        store, name = self.data[self.target], f"data[{self.target!r}].y"
        if "y" not in store:
            labelled = [kind for kind, other in self.data.node_items() if "y" in other]
            raise ValueError(f"{name} must hold the labels; the node types with a y are {labelled}")
        return read_labels(name, read_tensor(name, store.y), self.label_kind)

    def masks(self) -> dict[str, Tensor]:
        """The data's own masks by part, unless ``split`` replaces them."""
        store, masks = self.data[self.target], {}
        for part in PARTS if self.split is None else ():
            if f"{part}_mask" in store:
                name = f"data[{self.target!r}].{part}_mask"
                mask = read_tensor(name, store[f"{part}_mask"])
                masks[part] = read_mask(name, mask, len(store.y))
        return masks

    def nodes(self, seed: int = 0) -> dict[str, Tensor]:
        """The ids of the ``"train"``, ``"val"`` and ``"test"`` nodes of the run with ``seed``."""
        shares = DEFAULT_SHARES if self.split is None else self.split
        return split_nodes(self.labels().known, self.masks(), shares, seed)


def read_tensor(name: str, value: Any) -> Tensor:
    """A plain, dense tensor on the CPU, which shares the memory of ``value`` where it can."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        value = torch.tensor(np.ascontiguousarray(value))
    if not isinstance(value, Tensor) or value.is_complex():
        raise ValueError(
            f"{name} must be a tensor of real numbers; torch.tensor converts lists and NumPy arrays"
        )
    if hasattr(value, "as_tensor"):  # PyG's EdgeIndex and Index.
        value = value.as_tensor()
    if value.requires_grad:
        value = value.detach()
    value = value.cpu()
    if value.layout == torch.strided:
        return value
    try:
        check_sparse(name, value)
        return value.to_dense()
    except (IndexError, TypeError, RuntimeError) as error:
        raise ValueError(
            f"The sparse {name} of shape {list(value.shape)} cannot be made dense ({error}). "
            "For one-hot ids, leave it out: a node type without x gets embeddings"
        ) from error
