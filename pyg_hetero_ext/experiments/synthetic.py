"""A synthetic graph with DBLP's schema."""

import torch
from torch import Tensor
from torch_geometric.data import HeteroData

_CLASSES, _CONFERENCES, _AUTHORS_PER_PAPER = 4, 20, 2


def synthetic_dblp(
    authors: int = 1200,
    papers: int = 3000,
    terms: int = 2000,
    terms_per_paper: int = 4,
    words: int = 200,
) -> HeteroData:
    """The same graph on every call. Counts must be multiples of four.

    Every node has a hidden area, and edges mostly stay within one. An author's label is their
    area, but their features are noise, so the label can be learned only through the edges.
    """
    generator = torch.Generator().manual_seed(0)

    def draw(high: int, count: int) -> Tensor:
        return torch.randint(high, (count,), generator=generator)

    def mostly_within(area: Tensor, nodes: int, share: float) -> Tensor:
        """For each area, one of ``nodes`` nodes; node ``i`` lies in area ``i % 4``."""
        stays = torch.rand(area.numel(), generator=generator) < share
        area = torch.where(stays, area, draw(_CLASSES, area.numel()))
        return draw(nodes // _CLASSES, area.numel()) * _CLASSES + area

    data, paper = HeteroData(), torch.arange(papers)
    data["author"].x = torch.randn(authors, 32, generator=generator)
    data["author"].y = torch.arange(authors) % _CLASSES
    place = torch.randperm(authors, generator=generator) / authors
    data["author"].train_mask = place < 0.3
    data["author"].val_mask = (place >= 0.3) & (place < 0.45)
    data["author"].test_mask = place >= 0.45
    data["paper"].x = torch.zeros(papers, words)
    for _ in range(4):
        data["paper"].x[paper, mostly_within(paper % _CLASSES, words, 0.5)] = 1
    data["term"].x = torch.randn(terms, 16, generator=generator)
    data["conference"].num_nodes = _CONFERENCES
    links = (
        ("author", authors, _AUTHORS_PER_PAPER, 0.9),
        ("term", terms, terms_per_paper, 0.5),
        ("conference", _CONFERENCES, 1, 0.9),
    )
    for kind, nodes, per_paper, share in links:
        source = paper.repeat_interleave(per_paper)
        edges = torch.stack([source, mostly_within(source % _CLASSES, nodes, share)])
        data["paper", "to", kind].edge_index = edges
        data[kind, "to", "paper"].edge_index = edges.flip(0)
    return data
