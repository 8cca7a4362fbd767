"""The kinds of case from which each device's suite is made."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch_geometric.typing import WITH_SEGMM

from benchmarks import graphs, layers, sampled, subclasses, zoo
from benchmarks.steps import training_step

# Title, graph, widths (none for no features) and options.
RGCN_ROWS = [
    ("AIFB, 64 to 64", "AIFB", (64, 64), {}),
    ("MUTAG, 64 to 64, 30 bases", "MUTAG", (64, 64), {"num_bases": 30}),
    ("MUTAG, featureless to 16, 30 bases", "MUTAG", (0, 16), {"num_bases": 30}),
    ("WN18RR, 200 to 200, 2 bases", "WN18RR", (200, 200), {"num_bases": 2}),
    ("FB15k-237, 100 to 100", "FB15k-237", (100, 100), {}),
    ("FB15k-237, 500 to 500, 100 blocks", "FB15k-237", (500, 500), {"num_blocks": 100}),
]


class Case(NamedTuple):
    """``build(contender, device, dtype)`` makes a trial. The first contender is "ours".

    Cases with one title must have one result.
    """

    group: str
    title: str
    build: Callable
    contenders: list[str]
    weigh: bool = False
    work: Callable | None = None
    captured: bool = False  # in bfloat16, each contender replaying a CUDA graph
    for_dgl: Callable | None = None  # makes the task of dgl_peer
    apart: tuple[str, ...] = ()  # contenders with another result, checked against each other


def bind(function, *arguments):
    return lambda contender, device, dtype: function(contender, *arguments, device, dtype)


def rgcn_case(cuda, group, title, load, widths, options=None, mode="train", skip=()):
    options, names = options or {}, ["ours", "RGCNConv", "FastRGCNConv"]
    if WITH_SEGMM and widths[0] and not options:  # PyG uses it for full weights only.
        names.append("pyg-lib")
    if cuda and group == "rgcn":
        names += ["ours, Plan", "FastRGCNConv, compiled", *["grouped_mm"] * bool(widths[0])]
    names = ["ours"] if group == "scaling" else [name for name in names if name not in skip]
    work = partial(layers.rgcn_work, load, widths, options) if group == "rgcn" else None
    build = bind(layers.rgcn, load, widths, options, mode)
    case = Case(group, title, build, names, group in ("rgcn", "scaling"), work)
    if cuda or group != "rgcn" or not widths[0]:
        return case
    return case._replace(for_dgl=partial(layers.rgcn_for_dgl, load, widths, options))


def segments_case(cuda, group, name, width):
    load = partial(graphs.relation_sizes, name)
    names = ["ours", "loop", *(["grouped_mm"] if cuda else ["pyg-lib"] * WITH_SEGMM)]
    work = partial(layers.segments_work, load, width)
    title = f"segment_matmul, {name}, width {width}"
    return Case(group, title, bind(layers.segments, load, width), names, work=work)


def step_case(title, name, tuned=False, load=graphs.dblp, extra=(), group="steps"):
    build = bind(training_step, load, name, tuned)
    return Case(group, title, build, ["ours", "PyG", *extra], name == "han-metapaths")


def sampled_case(title, sample, size, name, extra=(), inference=False):
    build = bind(sampled.step, sample, size, name, inference)
    return Case("sampled", title, build, ["ours", "PyG", *extra])


def subclass_case(name, load, edges):
    peers = ["PyG", *["pyg-lib"] * (WITH_SEGMM and name.startswith("R-GCN"))]
    build = bind(subclasses.trial, name, load)
    return Case("subclasses", f"{name}, {edges:,} edges", build, ["ours", *peers], edges > 5000)


def zoo_case(name, graph, weigh, extra=()):
    build = bind(zoo.step, name, graph)
    return Case("zoo", f"{name}, {graph}", build, ["ours", "PyG", *extra], weigh)


def real(name):
    return partial(graphs.knowledge_graph, name)
