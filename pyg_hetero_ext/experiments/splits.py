"""Which labelled nodes train, validate and test."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate

import torch
from torch import Tensor

PARTS = ("train", "val", "test")
DEFAULT_SHARES = (60, 20, 20)


def check_shares(shares: Sequence[float]) -> None:
    if len(shares) != 3 or not all(0 <= share < math.inf for share in shares) or not shares[0]:
        raise ValueError(
            "split must be three proportions for training, validation and test, such as 24/6/70, "
            f"with none negative and the first above 0; got {'/'.join(map(str, shares))}"
        )


def read_mask(name: str, mask: Tensor, count: int) -> Tensor:
    if mask.shape not in ((count,), (count, 1)) or not ((mask == 0) | (mask == 1)).all():
        raise ValueError(
            f"{name} must hold True or False for each of the {count} nodes, got {mask.dtype} of "
            f"shape {list(mask.shape)}; torch_geometric.utils.index_to_mask converts node ids"
        )
    return mask.reshape(count).bool()


def split_nodes(
    known: Tensor, masks: Mapping[str, Tensor], shares: Sequence[float], seed: int
) -> dict[str, Tensor]:
    """Each part's node ids. Parts without a mask share the labelled nodes that no mask takes."""
    masks = {part: mask & known for part, mask in masks.items()}
    free = known.clone()
    for part, mask in masks.items():
        free &= ~mask
        if part != "train" and "train" in masks and (both := int((mask & masks["train"]).sum())):
            raise ValueError(
                f"train_mask and {part}_mask share {both} nodes, whose scores would mean nothing. "
                "Separate them, or replace the masks with a split such as --split 60/20/20"
            )
    nodes = {part: mask.nonzero().view(-1) for part, mask in masks.items()}
    wanted = {part: share for part, share in zip(PARTS, shares) if part not in masks}
    pool = free.nonzero().view(-1)
    pool = pool[torch.randperm(len(pool), generator=torch.Generator().manual_seed(seed))]
    ends = [round(len(pool) * end / sum(wanted.values())) for end in accumulate(wanted.values())]
    for part, drawn in zip(wanted, pool.tensor_split(ends)):
        nodes[part] = drawn.sort().values
    if not nodes["train"].numel():
        raise ValueError(
            f"None of the {int(known.sum())} labelled nodes is left for training. Put some into "
            "train_mask, or use a split such as --split 60/20/20"
        )
    return {part: nodes[part] for part in PARTS}
