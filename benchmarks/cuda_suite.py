"""What is measured on a GPU, the most important first, as a run may be cut short."""

from functools import partial

from benchmarks import batches, graphs, subclasses, zoo
from benchmarks.cases import (
    RGCN_ROWS,
    Case,
    real,
    rgcn_case,
    sampled_case,
    segments_case,
    step_case,
    subclass_case,
    zoo_case,
)
from benchmarks.report import COMPILED, PLANS, READY

_PLAN = "ours, Plan"
_SEGMENTS = ("AIFB", "MUTAG", "BGS", "AM", "FB15k-237")
# Title, sampler, seeds and model.
_SAMPLED_ROWS = [
    ("like mag, 1,024 seeds, SAGE", batches.mag, 1024, "SAGE"),
    ("like mag, 1,024 seeds, GAT", batches.mag, 1024, "GAT"),
    ("like mag, 32 seeds, SAGE", batches.mag, 32, "SAGE"),
    ("like RelBench, 512 seeds", batches.relbench, 512, "HeteroConv"),
    ("like mag, 64 seeds, MLPerf's R-GAT", batches.mag_three_hops, 64, "R-GAT"),
    ("link prediction, 128 pairs, SAGE", batches.links, 64, "SAGE"),
]


def _captured(case):
    peer = next(n for n in ("grouped_mm", "FastRGCNConv", "PyG") if n in case.contenders)

    def build(contender, *rest):
        return case.build(_PLAN if contender == "ours" else contender, *rest)

    return Case("captured", case.title, build, ["ours", peer], work=case.work, captured=True)


def _sampled():
    cases = [sampled_case(*row, (PLANS, READY, COMPILED)) for row in _SAMPLED_ROWS]
    han = sampled_case("like mag, 1,024 seeds, HAN", batches.mag, 1024, "HAN", (PLANS, READY))
    small = sampled_case("DataLoader, 128 small graphs", batches.small_graphs, 128, "HeteroConv")
    return [*cases, han._replace(apart=(PLANS, READY)), small]


def _segments(*widths):
    return [segments_case(True, "segments", name, width) for name in _SEGMENTS for width in widths]


def prepare():
    """Puts into the cache all that needs a data set or a sampler."""
    graphs.dblp(dense=False)
    for name in {*graphs.KNOWLEDGE_GRAPHS, *_SEGMENTS}:
        graphs.relation_sizes(name)
    for _, sample, size, _ in _SAMPLED_ROWS:
        batches.load(sample, size)
    batches.load(batches.small_graphs, 128)


def cases():
    layers = [rgcn_case(True, "rgcn", title, real(name), *rest) for title, name, *rest in RGCN_ROWS]
    steps = [
        step_case(f"{name.upper()}, DBLP, bags of words", name, extra=(_PLAN, COMPILED))
        for name in ("han", "gat", "sage")
    ]
    huge = partial(graphs.synthetic, 1_000_000, 20_000_000, 32, hubs=True)
    large = [
        rgcn_case(True, "rgcn", "synthetic, 20M edges, 64 to 64", huge, (64, 64)),
        step_case("HAN on APA, APCPA, APTPA", "han-metapaths", extra=(_PLAN,)),
    ]
    new_graphs = [
        rgcn_case(True, "new graph", title, real(name), *rest, "new graph")
        for title, name, *rest in (RGCN_ROWS[0], RGCN_ROWS[3], RGCN_ROWS[4])
    ]
    hubs = partial(graphs.synthetic, 100_000, 2_000_000, 12, True)
    return [
        *layers,
        *steps,
        *[zoo_case(name, "DBLP", True, [COMPILED]) for name in ("HGTConv", "GATv2Conv")],
        *_sampled(),
        *new_graphs,
        *_segments(64, 256),
        *large,
        *[subclass_case(name, hubs, 2_000_000) for name in subclasses.LARGE_ROWS],
        *[zoo_case(name, "synthetic hubs, 2M edges", True) for name in (*zoo.TYPED, *zoo.ALONE)],
        *map(_captured, [*layers, *steps, *large]),
        *_segments(32, 128),
    ]
