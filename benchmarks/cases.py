"""What is measured on each device."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import NamedTuple

from torch_geometric.typing import WITH_PYG_LIB, WITH_SEGMM, WITH_TORCH_SPARSE

from benchmarks import batches, graphs, layers, sampled, subclasses, zoo
from benchmarks.report import BLOCKS, DENSE, PLANS
from benchmarks.steps import han_for_dgl, training_step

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
    """``build(contender, device, dtype)`` makes a trial. The first contender is "ours"."""

    group: str
    title: str
    build: Callable
    contenders: list[str]
    weigh: bool = False
    work: Callable | None = None
    captured: bool = False  # in bfloat16, each contender replaying a CUDA graph
    for_dgl: Callable | None = None  # makes the task of dgl_peer
    apart: tuple[str, ...] = ()  # contenders with another result, checked against each other
    seconds: float | None = None  # of timing per contender, if not the device's default


def _bind(function, *arguments):
    return lambda contender, device, dtype: function(contender, *arguments, device, dtype)


def _rgcn(cuda, group, title, load, widths, options=None, mode="train", skip=()):
    options, names = options or {}, ["ours", "RGCNConv", "FastRGCNConv"]
    if WITH_SEGMM and widths[0] and not options:  # PyG uses it for full weights only.
        names.append("pyg-lib")
    if cuda and group == "rgcn":
        names += ["ours, Plan", "FastRGCNConv, compiled", *["grouped_mm"] * bool(widths[0])]
    names = ["ours"] if group == "scaling" else [name for name in names if name not in skip]
    work = partial(layers.rgcn_work, load, widths, options) if group == "rgcn" else None
    build = _bind(layers.rgcn, load, widths, options, mode)
    case = Case(group, title, build, names, group in ("rgcn", "scaling"), work)
    if cuda or group != "rgcn" or not widths[0]:
        return case
    return case._replace(for_dgl=partial(layers.rgcn_for_dgl, load, widths, options))


def _segments(cuda, group, name, width):
    load = partial(graphs.relation_sizes, name)
    names = ["ours", "loop", *(["grouped_mm"] if cuda else ["pyg-lib"] * WITH_SEGMM)]
    work = partial(layers.segments_work, load, width)
    title = f"segment_matmul, {name}, width {width}"
    return Case(group, title, _bind(layers.segments, load, width), names, work=work)


def _step(title, name, tuned=False, load=graphs.dblp, extra=()):
    build = _bind(training_step, load, name, tuned)
    return Case("steps", title, build, ["ours", "PyG", *extra], name == "han-metapaths")


def _real(name):
    return partial(graphs.knowledge_graph, name)


def cuda_cases():
    cases = [_rgcn(True, "rgcn", title, _real(name), *rest) for title, name, *rest in RGCN_ROWS]
    large = partial(graphs.synthetic, 1_000_000, 20_000_000, 32, hubs=True)
    cases.append(_rgcn(True, "rgcn", "synthetic, 20M edges, 64 to 64", large, (64, 64)))
    plan = ["ours, Plan"]
    cases += [
        _step("tutorial HAN", "han", extra=plan),
        _step("tutorial GAT", "gat", extra=plan),
        _step("two-layer SAGE", "sage", extra=plan),
        _step("HAN on APA, APCPA, APTPA", "han-metapaths", extra=plan),
    ]
    for title, name, *rest in (RGCN_ROWS[0], RGCN_ROWS[3], RGCN_ROWS[4]):
        cases.append(_rgcn(True, "new graph", title, _real(name), *rest, "new graph"))
    for name in ("AIFB", "MUTAG", "BGS", "AM", "FB15k-237"):
        cases += [_segments(True, "segments", name, width) for width in (32, 64, 128, 256)]
    return cases + [_captured(case) for case in cases if case.group in ("rgcn", "steps")]


def _captured(case):
    peer = next(n for n in ("grouped_mm", "FastRGCNConv", "PyG") if n in case.contenders)

    def build(contender, *rest):
        return case.build("ours, Plan" if contender == "ours" else contender, *rest)

    return Case("captured", case.title, build, ["ours", peer], work=case.work, captured=True)


def _wide():
    synthetic = partial(partial, graphs.synthetic)
    aifb, fb, tiny = _real("AIFB"), _real("FB15k-237"), synthetic(100, 300, 4)
    fast = ["FastRGCNConv"]  # Left out where its [edges, in, out] tensor passes 10 GB.
    rows = [
        ("new graph each step, AIFB, 64", aifb, 64, "new graph", ()),
        ("new graph each step, FB15k-237, 100", fb, 100, "new graph", fast),
        ("new graph each step, 5,000 edges, 64", synthetic(2000, 5000, 20), 64, "new graph", ()),
        ("inference, AIFB, 64", aifb, 64, "inference", ()),
        ("inference, FB15k-237, 100", fb, 100, "inference", fast),
        ("300 edges, 4 relations, 16", tiny, 16, "train", ()),
        ("600 edges, 30 relations, 32", synthetic(200, 600, 30), 32, "train", ()),
        ("2 relations, uniform, 64", synthetic(20_000, 200_000, 2), 64, "train", ()),
        ("2,000 relations, uniform, 32", synthetic(5000, 50_000, 2000), 32, "train", ()),
        ("2,000 relations, hubs, 32", synthetic(5000, 50_000, 2000, True), 32, "train", ()),
        ("20 relations, uniform, 8", synthetic(20_000, 200_000, 20), 8, "train", ()),
        ("20 relations, hubs, 77", synthetic(20_000, 200_000, 20, True), 77, "train", ()),
        ("8 relations, hubs, 1,024", synthetic(4000, 40_000, 8, True), 1024, "train", fast),
        ("edge_weight with a gradient, AIFB, 64", aifb, 64, "edge_weight", ()),
        ("a subclass's own message, AIFB, 64", aifb, 64, "message", ()),
    ]
    cases = [
        _rgcn(False, "wide", f"RGCNConv, {title}", load, (width, width), mode=mode, skip=skip)
        for title, load, width, mode, skip in rows
    ]
    cases += [_segments(False, "wide", *row) for row in (("AIFB", 32), ("FB15k-237", 128))]
    for title, load in (
        ("300 edges", tiny),
        ("200,000 edges", synthetic(20_000, 200_000, 1, True)),
    ):
        cases.append(
            Case(
                "wide",
                f"GATConv, {title}, 8 heads of 8",
                _bind(layers.gat, load, 8, 8),
                ["ours", "PyG"],
            )
        )
    small = partial(graphs.synthetic_schema, 3, 6, 60, 100, 64)
    for layer in ("HeteroRGCNConv", "HeteroConv"):
        for title, load in (("DBLP's edges", graphs.dblp), ("600 edges", small)):
            cases.append(
                Case(
                    "wide",
                    f"{layer}, {title}, 64",
                    _bind(layers.hetero_layer, load, layer),
                    ["ours", "PyG"],
                )
            )
    dense = partial(graphs.synthetic_schema, 3, 6, 10_000, 60_000, 256)
    steps = [(name, "dense features, 256", dense) for name in ("han", "sage")]
    for share in (3, 7):
        words = partial(graphs.synthetic_schema, 3, 6, 5000, 20_000, 2000, share / 100)
        steps += [(name, f"bags of words, {share}% non-zeros", words) for name in ("han", "sage")]
    if WITH_PYG_LIB:
        batch = ("a new sampled batch", graphs.sampled_batch)
        steps += [(name, *batch) for name in ("han", "gat", "sage")]
    for name, title, load in steps:
        step = _step(f"{name.upper()} step, {title}", name, load=load)
        cases.append(step._replace(group="wide"))
    return cases


def _small():
    cases = []
    for layer, types, is_new in product(("SAGE", "GAT"), (6, 60), (False, True)):
        load = partial(graphs.synthetic_schema, 3 if types == 6 else 20, types, 8, 10, 16)
        title = f"HeteroConv of {layer}, {types} edge types" + ", new graph" * is_new
        build = _bind(layers.small_graphs, load, layer, is_new)
        cases.append(Case("small", title, build, ["ours", "PyG"]))
    return cases


def _sampled():
    def case(title, sample, size, name, extra=(PLANS,), inference=False):
        build = _bind(sampled.step, sample, size, name, inference)
        return Case("sampled", title, build, ["ours", "PyG", *extra])

    cases = []
    if WITH_PYG_LIB:
        for name in ("SAGE", "GAT", "HAN"):
            large = case(f"like mag, 1,024 seeds, {name}", batches.mag, 1024, name, (PLANS, BLOCKS))
            # On blocks, HAN's semantic mean covers only the computed rows.
            cases.append(large._replace(weigh=True, apart=(PLANS, BLOCKS) * (name == "HAN")))
        cases += [
            case("like mag, 32 seeds, SAGE", batches.mag, 32, "SAGE", (PLANS, BLOCKS)),
            case("like RelBench, 32 seeds", batches.relbench, 32, "HeteroConv"),
            case("like RelBench, 512 seeds", batches.relbench, 512, "HeteroConv"),
            case("link prediction, 128 pairs, SAGE", batches.links, 64, "SAGE"),
            case("inference, 1,024 seeds, SAGE", batches.mag, 1024, "SAGE", inference=True),
        ]
    if WITH_TORCH_SPARSE:
        cases.append(case("HGTLoader, 1,024 seeds, SAGE", batches.hgt, 1024, "SAGE"))
    return cases + [
        case(f"DataLoader, {size} small graphs", batches.small_graphs, size, "HeteroConv", ())
        for size in (16, 128)
    ]


def _subclasses():
    cases = []
    for name, (nodes, edges) in product(subclasses.ROWS, ((1000, 5000), (20_000, 200_000))):
        load = partial(graphs.synthetic, nodes, edges, 12, True)
        cases.append(_subclass(name, load, edges))
    large = partial(graphs.synthetic, 100_000, 2_000_000, 12, True)
    return cases + [_subclass(name, large, 2_000_000) for name in subclasses.LARGE_ROWS]


def _subclass(name, load, edges):
    peers = ["PyG", *["pyg-lib"] * (WITH_SEGMM and name.startswith("R-GCN"))]
    build = _bind(subclasses.trial, name, load)
    return Case("subclasses", f"{name}, {edges:,} edges", build, ["ours", *peers], edges > 5000)


def _zoo():
    def case(title, build, weigh, extra=()):
        return Case("zoo", title, build, ["ours", "PyG", *extra], weigh, apart=extra, seconds=0.2)

    large = ["DBLP", "synthetic hubs", *["like mag, 64 seeds"] * WITH_PYG_LIB]
    rows = [
        *product(zoo.TYPED, [*large, "60 edges"]),
        *product(zoo.WITH_EDGE_FEATURES, ["32 small graphs"]),
        *product(zoo.ALONE, [*large, "60 edges"]),
    ]
    cases = [case(", ".join(row), _bind(zoo.step, *row), row[1] in large) for row in rows]
    for (size, types), order in product(((100, 4), (50_000, 16)), ("sorted", "unsorted", "new")):
        build = _bind(zoo.hetero_linear, size, types, order == "sorted", order == "new")
        title = f"HeteroLinear, {size:,} rows, {types} {order.replace('new', 'new unsorted')} types"
        cases.append(case(title, build, size > 100 and order != "new", (DENSE,)))
    return cases


def cpu_cases():
    cases = [_rgcn(False, "rgcn", title, _real(name), *rest) for title, name, *rest in RGCN_ROWS]
    many = partial(graphs.synthetic_schema, 10, 200, 1000, 1000, 64)
    cases += [
        _step("tutorial HAN", "han"),
        _step("tutorial GAT", "gat"),
        _step("two-layer SAGE", "sage"),
        _step("tutorial HAN, CSR features, targets", "han", tuned=True),
        _step("tutorial GAT, CSR features, targets", "gat", tuned=True),
        _step("HAN on APA, APCPA, APTPA", "han-metapaths")._replace(for_dgl=han_for_dgl),
        _step("SAGE, synthetic, 200 edge types", "sage", load=many),
        _step("GAT, synthetic, 200 edge types", "gat", load=many),
        _step("SAGE, synthetic, 200 edge types, targets", "sage", True, many),
        _step("GAT, synthetic, 200 edge types, targets", "gat", True, many),
        *_wide(),
        *_small(),
        *_sampled(),
        *_subclasses(),
        *_zoo(),
    ]
    for millions in (0.5, 1, 2, 5):
        load = partial(graphs.synthetic, int(millions * 50_000), int(millions * 1e6), 20, True)
        cases.append(_rgcn(False, "scaling", f"{millions}M edges, 64 to 64", load, (64, 64)))
    for name in ("han", "sage"):
        step = _step(f"{name.upper()} step", name)
        cases.append(step._replace(group="compile", contenders=["ours", "ours, compiled"]))
    layer = _rgcn(False, "compile", "RGCNConv, FB15k-237, 100", _real("FB15k-237"), (100, 100))
    return [*cases, layer._replace(contenders=["ours", "ours, compiled"])]


SUITES = {"cpu": cpu_cases, "cuda": cuda_cases}
