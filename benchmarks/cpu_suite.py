"""What is measured on the CPU."""

from functools import partial
from itertools import product

from torch_geometric.typing import WITH_PYG_LIB, WITH_TORCH_SPARSE

from benchmarks import batches, graphs, layers, subclasses, zoo
from benchmarks.cases import (
    RGCN_ROWS,
    Case,
    bind,
    real,
    rgcn_case,
    sampled_case,
    segments_case,
    step_case,
    subclass_case,
    zoo_case,
)
from benchmarks.report import BLOCKS, COMPILED, DENSE, PLANS, TARGETS
from benchmarks.steps import han_for_dgl


def _steps():
    cases, extra = [], (COMPILED, TARGETS)
    features = {
        "bags of words": graphs.dblp,
        "no zeros": graphs.dense_dblp,
        "width 128": partial(graphs.dense_dblp, 128),
    }
    for name, (kind, load) in product(("han", "gat", "sage"), features.items()):
        cases.append(step_case(f"{name.upper()}, DBLP, {kind}", name, load=load, extra=extra))
    for name in ("han", "gat"):  # torch.compile does not take sparse tensors.
        cases.append(step_case(f"{name.upper()}, DBLP, CSR and targets", name, True))
    metapaths = step_case("HAN on APA, APCPA, APTPA", "han-metapaths", extra=[COMPILED])
    cases.append(metapaths._replace(for_dgl=han_for_dgl))
    many = partial(graphs.synthetic_schema, 10, 200, 1000, 1000, 64)
    for name in ("sage", "gat"):
        cases.append(step_case(f"{name.upper()}, 200 edge types", name, load=many, extra=[TARGETS]))
    return cases


def _wide():
    synthetic = partial(partial, graphs.synthetic)
    aifb, fb, tiny = real("AIFB"), real("FB15k-237"), synthetic(100, 300, 4)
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
        rgcn_case(False, "wide", f"RGCNConv, {title}", load, (width, width), mode=mode, skip=skip)
        for title, load, width, mode, skip in rows
    ]
    cases += [segments_case(False, "wide", *row) for row in (("AIFB", 32), ("FB15k-237", 128))]
    for title, load in (
        ("300 edges", tiny),
        ("200,000 edges", synthetic(20_000, 200_000, 1, True)),
    ):
        cases.append(
            Case(
                "wide",
                f"GATConv, {title}, 8 heads of 8",
                bind(layers.gat, load, 8, 8),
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
                    bind(layers.hetero_layer, load, layer),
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
        cases.append(step_case(f"{name.upper()} step, {title}", name, load=load, group="wide"))
    return cases


def _small():
    cases = []
    for layer, types, is_new in product(("SAGE", "GAT"), (6, 60), (False, True)):
        load = partial(graphs.synthetic_schema, 3 if types == 6 else 20, types, 8, 10, 16)
        title = f"HeteroConv of {layer}, {types} edge types" + ", new graph" * is_new
        build = bind(layers.small_graphs, load, layer, is_new)
        cases.append(Case("small", title, build, ["ours", "PyG"]))
    return cases


def _sampled():
    cases, plans = [], (PLANS,)
    if WITH_PYG_LIB:
        for name in ("SAGE", "GAT", "HAN"):
            title, extra = f"like mag, 1,024 seeds, {name}", (PLANS, BLOCKS, COMPILED)
            large = sampled_case(title, batches.mag, 1024, name, extra)
            # On blocks, HAN's semantic mean covers only the computed rows.
            cases.append(large._replace(weigh=True, apart=(PLANS, BLOCKS) * (name == "HAN")))
        cases += [
            sampled_case("like mag, 32 seeds, SAGE", batches.mag, 32, "SAGE", extra),
            sampled_case("like RelBench, 32 seeds", batches.relbench, 32, "HeteroConv", plans),
            sampled_case("like RelBench, 512 seeds", batches.relbench, 512, "HeteroConv", plans),
            sampled_case("link prediction, 128 pairs, SAGE", batches.links, 64, "SAGE", plans),
            sampled_case("inference, 1,024 seeds, SAGE", batches.mag, 1024, "SAGE", plans, True),
        ]
    if WITH_TORCH_SPARSE:
        cases.append(sampled_case("HGTLoader, 1,024 seeds, SAGE", batches.hgt, 1024, "SAGE", plans))
    for size in (16, 128):
        title = f"DataLoader, {size} small graphs"
        cases.append(sampled_case(title, batches.small_graphs, size, "HeteroConv", (COMPILED,)))
    return cases


def _subclasses():
    cases = []
    for name, (nodes, edges) in product(subclasses.ROWS, ((1000, 5000), (20_000, 200_000))):
        load = partial(graphs.synthetic, nodes, edges, 12, True)
        cases.append(subclass_case(name, load, edges))
    large = partial(graphs.synthetic, 100_000, 2_000_000, 12, True)
    return cases + [subclass_case(name, large, 2_000_000) for name in subclasses.LARGE_ROWS]


def _zoo():
    large = ["DBLP", "synthetic hubs", *["like mag, 64 seeds"] * WITH_PYG_LIB]
    rows = [
        *product(zoo.TYPED, [*large, "60 edges"]),
        *product(zoo.WITH_EDGE_FEATURES, ["32 small graphs"]),
        *product(zoo.ALONE, [*large, "60 edges"]),
    ]
    cases = [
        zoo_case(name, graph, graph in large, [COMPILED] * (graph == "DBLP"))
        for name, graph in rows
    ]
    for (size, types), order in product(((100, 4), (50_000, 16)), ("sorted", "unsorted", "new")):
        build = bind(zoo.hetero_linear, size, types, order == "sorted", order == "new")
        title = f"HeteroLinear, {size:,} rows, {types} {order.replace('new', 'new unsorted')} types"
        weigh = size > 100 and order != "new"
        cases.append(Case("linear", title, build, ["ours", "PyG", DENSE], weigh, apart=(DENSE,)))
    return cases


def cases():
    cases = [rgcn_case(False, "rgcn", title, real(name), *rest) for title, name, *rest in RGCN_ROWS]
    cases += [*_steps(), *_sampled(), *_zoo(), *_subclasses(), *_small(), *_wide()]
    for millions in (0.5, 1, 2, 5):
        load = partial(graphs.synthetic, int(millions * 50_000), int(millions * 1e6), 20, True)
        cases.append(rgcn_case(False, "scaling", f"{millions}M edges, 64 to 64", load, (64, 64)))
    for name in ("han", "sage"):
        step = step_case(f"{name.upper()} step", name, group="compile")
        cases.append(step._replace(contenders=["ours", "ours, compiled"]))
    layer = rgcn_case(False, "compile", "RGCNConv, FB15k-237, 100", real("FB15k-237"), (100, 100))
    return [*cases, layer._replace(contenders=["ours", "ours, compiled"])]
