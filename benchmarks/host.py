"""The host's work for one forward and backward pass, ours and PyG's: python -m benchmarks.host

It needs Triton and the data sets, but no GPU. ``counting.py`` says what is counted. With
``--details``, each of our rows also lists its operators, launches, waits and Python functions.
"""

import argparse
import copy
import pickle
import re
from functools import partial
from itertools import accumulate
from pathlib import Path
from types import SimpleNamespace

import torch
from torch_geometric import nn as pyg

from benchmarks import graphs, zoo
from benchmarks.counting import Counts, count
from pyg_hetero_ext import nn as ours
from pyg_hetero_ext.experiments import models
from pyg_hetero_ext.experiments.recipes import with_zero_features
from pyg_hetero_ext.ops import segment_matmul
from pyg_hetero_ext.transforms import AddLayerPlans


def _from_a_worker(task, layers):
    """A pickled batch with plans for 32 seeds. Each time it is loaded, all its tensors are new."""
    batch = copy.copy(task.data)
    batch[task.target].batch_size = 32
    return pickle.dumps(AddLayerPlans(layers)(batch))


def model_step(task, name, library, graph="known", details=None):
    """A tutorial model. ``graph`` is "known", "new", "Plan" or "AddLayerPlans"."""
    if name == "HAN":
        model = models.HAN(task, library.HANConv(-1, 128, task.data.metadata(), 8, dropout=0.6))
    else:
        model = models.Converted(task, getattr(models, name)(task.num_classes), library.to_hetero)
    if graph == "AddLayerPlans":
        sent = _from_a_worker(task, 2 if name == "SAGE" else 1)
        return count(model, model.parameters, lambda: [pickle.loads(sent)], details=details)
    x, edges = task.data.x_dict, {k: e.clone() for k, e in task.data.edge_index_dict.items()}
    if graph == "Plan":
        edges = {kind: ours.Plan(index) for kind, index in edges.items()}

    def arguments():
        given = {k: e.clone() for k, e in edges.items()} if graph == "new" else edges
        return [SimpleNamespace(x_dict=x, edge_index_dict=given)]

    return count(model, model.parameters, arguments, details=details)


def rgcn_step(typed, library, graph="known", details=None):
    edge_index, edge_type, nodes, relations = typed.to("cpu")
    conv = (ours.RGCNConv if library is ours else pyg.FastRGCNConv)(64, 64, relations)
    x = torch.randn(nodes, 64, requires_grad=True)
    edges = [conv.plan(edge_index, edge_type)] if graph == "Plan" else [edge_index, edge_type]

    def arguments():
        return [x, *([tensor.clone() for tensor in edges] if graph == "new" else edges)]

    return count(conv, lambda: [x, *conv.parameters()], arguments, details=details)


def segment_step(sizes, details=None):
    """``ptr`` stays on the CPU."""
    x = torch.randn(sum(sizes), 64, requires_grad=True)
    weight = torch.randn(len(sizes), 64, 64, requires_grad=True)
    ptr = torch.tensor([0, *accumulate(sizes)])
    return count(segment_matmul, lambda: (x, weight), lambda: (x, ptr, weight), [ptr], details)


def zoo_step(name, library, graph="known", details=None, dataset="DBLP"):
    """Two layers of ``zoo.MODELS[name]`` and a head. ``graph`` is "known" or "new"."""
    model, forward, arguments, _ = zoo.network(library, name, dataset, graph == "new")
    return count(forward, model.parameters, arguments, details=details)


def hetero_linear_step(is_sorted, library, graph="known", details=None):
    """With a ``graph`` that is "new", each call has other types."""
    layer = library.HeteroLinear(64, 64, 8, is_sorted)
    x, known = torch.randn(2000, 64, requires_grad=True), torch.randint(8, (2000,))

    def arguments():
        types = torch.randint_like(known, 8) if graph == "new" else known
        return x, types.sort()[0] if is_sorted else types

    return count(layer, lambda: [x, *layer.parameters()], arguments, details=details)


def hetero_dict_linear_step(num_types, library, details=None):
    x = {f"t{at}": torch.randn(100, 64, requires_grad=True) for at in range(num_types)}
    layer = library.HeteroDictLinear(64, 64, list(x))
    leaves = [*x.values(), *layer.parameters()]
    return count(lambda: torch.cat([*layer(x).values()]), lambda: leaves, details=details)


def _zoo_rows():
    steps = {
        name: partial(zoo_step, name, dataset="32 small graphs")
        if name in zoo.WITH_EDGE_FEATURES
        else partial(zoo_step, name)
        for name in zoo.MODELS
    }
    steps["HeteroLinear, 8 sorted types"] = partial(hetero_linear_step, True)
    steps["HeteroLinear, 8 unsorted types"] = partial(hetero_linear_step, False)
    rows = [
        (f"{name}, {graph}", partial(step, ours, graph), partial(step, pyg, graph))
        for name, step in steps.items()
        for graph in ("known", "new")
    ]
    for types in (4, 16):
        step = partial(hetero_dict_linear_step, types)
        rows.append((f"HeteroDictLinear, {types} types", partial(step, ours), partial(step, pyg)))
    return rows


def _print_details(details):
    functions = {
        f"{Path(code.co_filename).stem}.{code.co_name}:{code.co_firstlineno}": calls
        for code, calls in details.pop("functions").most_common()
    }
    for kind, found in {**details, "functions": functions}.items():
        print(f"    {kind}:", ", ".join(f"{name} {calls}" for name, calls in found.items()))


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.host", description=__doc__)
    parser.add_argument("--only", default="", help="a pattern for the rows' titles")
    parser.add_argument("--details", action="store_true")
    args = parser.parse_args()
    dblp, aifb = with_zero_features(graphs.dblp()), graphs.knowledge_graph("AIFB")
    steps = {name: partial(model_step, dblp, name) for name in ("HAN", "GAT", "SAGE")}
    steps["RGCNConv on AIFB"] = partial(rgcn_step, aifb)
    rows = [
        (
            f"{name}, {graph}",
            partial(step, ours, graph),
            graph != "Plan" and partial(step, pyg, graph),
        )
        for name, step in steps.items()
        for graph in ("known", "Plan", "new")
    ]
    rows += [
        (f"{name}, new with AddLayerPlans", partial(steps[name], ours, "AddLayerPlans"), None)
        for name in ("HAN", "GAT", "SAGE")
    ]
    rows.append(("segment_matmul", partial(segment_step, graphs.relation_sizes("AIFB")), None))
    rows += _zoo_rows()
    columns = (*Counts._fields, "sorts")
    print("| step, graph | PyG: calls / python / nodes |", " | ".join(columns), "|")
    print("|---|--:|" + "--:|" * len(columns))
    for title, our_step, their_step in rows:
        if not re.search(args.only, title):
            continue
        details = {}
        theirs = " / ".join(map(str, their_step()[:3])) if their_step else ""
        found = (*our_step(details), details["operators"]["sort"])
        print(f"| {title} | {theirs} |", " | ".join(map(str, found)), "|", flush=True)
        if args.details:
            _print_details(details)


if __name__ == "__main__":
    main()
