"""The command line: ``python -m pyg_hetero_ext train``, and ``check``."""

import argparse
import json
import logging
import os
import re
import statistics
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from pyg_hetero_ext.checks import check_positive
from pyg_hetero_ext.diagnosis import check
from pyg_hetero_ext.experiments.batches import rank_and_world
from pyg_hetero_ext.experiments.datasets import DATASETS, load_task
from pyg_hetero_ext.experiments.files import check_output
from pyg_hetero_ext.experiments.graph_file import load_graph
from pyg_hetero_ext.experiments.labels import LABEL_KINDS
from pyg_hetero_ext.experiments.metapaths import parse_metapath
from pyg_hetero_ext.experiments.models import HAN
from pyg_hetero_ext.experiments.predictions import write_predictions
from pyg_hetero_ext.experiments.recipes import MODELS, make_recipe
from pyg_hetero_ext.experiments.report import report, summarise
from pyg_hetero_ext.experiments.splits import check_shares
from pyg_hetero_ext.experiments.task import Task
from pyg_hetero_ext.experiments.training import train

log = logging.getLogger(__name__)

_MODEL_OPTIONS = ("num_layers", "norm", "num_bases", "num_blocks")
_EXTRA_OF = {"matplotlib": "plot", "sklearn": "plot", "rdflib": "rdf", "pandas": "rdf"}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m pyg_hetero_ext",
        description="train: trains a model that predicts nodes' labels. "
        "check: compares every operator with float64 on --device.",
    )
    add = parser.add_argument
    add("command", nargs="?", choices=["train", "check"], default="train")
    add("--dataset", choices=DATASETS, help="default: synthetic")
    add("--data", type=Path, metavar="FILE", help="your own HeteroData, from torch.save")
    add("--target", metavar="TYPE", help="the node type of --data whose y is predicted")
    add("--labels", choices=LABEL_KINDS, help="the kind of y (default: what its values show)")
    add("--split", metavar="A/B/C", help="random train/validation/test shares, such as 24/6/70")
    add("--no-reverse-edges", action="store_true", help="keep one-way edge types one-way")
    add(
        "--metapath",
        nargs="+",
        action="append",
        metavar="TYPE",
        help="for han-metapaths: node types from the target back to it; may be repeated",
    )
    add("--model", choices=MODELS, default="rgcn")
    add("--root", metavar="DIR", help="the PyG data set's root (default: data/<set>)")
    add("--seed", type=int, default=0, metavar="N")
    add("--runs", type=int, default=1, metavar="N", help="train with N seeds, from --seed up")
    add("--epochs", type=int, metavar="N", help="default: the model's own number")
    add("--device", metavar="D", help="default: cuda if there is one, else cpu")
    add("--num-layers", type=int, metavar="N", help="for the R-GCNs, sage and hgt")
    add("--norm", choices=["sym", "node"], help="for rgcn, in place of the mean")
    add("--num-bases", type=int, metavar="N", help="for rgcn")
    add("--num-blocks", type=int, metavar="N", help="for rgcn")
    add("--batch-size", type=int, metavar="N", help="seed nodes a step, over all processes")
    add("--num-neighbors", type=int, default=10, metavar="N", help="per hop and edge type; -1: all")
    add("--num-workers", type=int, default=0, metavar="N", help="processes that sample batches")
    add("--checkpoint", type=Path, metavar="PATH", help="save each epoch; resume if it exists")
    add("--predictions", type=Path, metavar="FILE", help="write the last run's here, as CSV")
    add("--plot", type=Path, metavar="DIR", help="write figures of the last run here")
    add("--json", action="store_true", help="end with the results as one line of JSON")
    return parser


def _device(name: str | None) -> torch.device:
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
        if device.type == "cuda" and "LOCAL_RANK" in os.environ:
            device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            torch.cuda.set_device(device)
        torch.ones(1, device=device).item()  # Reading it back also rules out "meta".
    except (RuntimeError, AssertionError, ImportError) as error:
        # For a device that it lacks, torch goes on to list all those that it has.
        reason = re.split(r"\. |\n", str(error))[0]
        raise ValueError(f"--device {name} cannot be used: {reason}") from error
    return device


def _shares(text: str | None) -> tuple[float, ...] | None:
    if text is None:
        return None
    try:
        shares = tuple(map(float, text.split("/")))
    except ValueError:
        raise ValueError(f"--split must be three numbers such as 24/6/70, got {text!r}") from None
    check_shares(shares)
    return shares


def _check_arguments(args: argparse.Namespace) -> None:
    check_positive("--runs", args.runs)
    check_positive("--num-neighbors", args.num_neighbors, lazy=True)
    if args.runs > 1 and args.checkpoint:
        raise ValueError(f"--checkpoint holds one run, but --runs is {args.runs}")
    if args.data and args.dataset:
        raise ValueError("Give either --data or --dataset")
    if args.target is not None and not args.data:
        raise ValueError("--target needs --data, as each --dataset has its own target")
    if args.root and "synthetic" in (args.dataset or "synthetic"):
        raise ValueError("--root needs a --dataset that is read from files, such as dblp")
    if args.metapath and args.model != "han-metapaths":
        raise ValueError(
            f"--metapath applies only to the model 'han-metapaths', not {args.model!r}"
        )
    if args.predictions:
        inputs = {"--data": args.data, "--checkpoint": args.checkpoint, "--plot": args.plot}
        check_output("--predictions", args.predictions, inputs)


def _task(args: argparse.Namespace) -> Task:
    split = _shares(args.split)
    if args.data:
        data = load_graph(args.data)
        if args.target is None:
            raise ValueError(f"--data needs a --target, one of the node types {data.node_types}")
        task = Task(args.data.name, data, args.target)
    else:
        task = load_task(args.dataset or "synthetic", args.root)
    joined = (end for kind in task.data.edge_types for end in kind[::2])
    node_types = list(dict.fromkeys([*task.data.node_types, *joined]))
    return replace(
        task,
        metapaths=[parse_metapath(path, node_types) for path in args.metapath or ()]
        or task.metapaths,
        split=split,
        label_kind=args.labels,
        add_reverse_edges=not args.no_reverse_edges,
    )


def _run(args: argparse.Namespace) -> None:
    if args.command == "check":
        sys.exit(0 if check(_device(args.device)) else 1)
    _check_arguments(args)
    if args.plot:  # Before training, so that a missing extra or a bad folder costs no run.
        from pyg_hetero_ext.experiments.plots import save_plots

        args.plot.mkdir(parents=True, exist_ok=True)
    device = _device(args.device)
    if dist.is_torchelastic_launched():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, world = rank_and_world()
    if rank > 0:  # The first process says it for all.
        logging.getLogger(__package__).setLevel(logging.ERROR)
    for turn in range(world):  # One at a time: the first downloads and processes the files.
        if turn == rank:
            task = _task(args)
        if world > 1:
            dist.barrier()
    options = {name: getattr(args, name) for name in _MODEL_OPTIONS}
    recipe = make_recipe(args.model, task, **{k: v for k, v in options.items() if v is not None})
    labels = task.labels()
    if args.data and not args.labels:
        log.warning("The labels are read as %s; --labels chooses another kind.", labels)
    seeds = range(args.seed, args.seed + args.runs)
    results = [
        train(
            recipe,
            seed,
            args.epochs,
            device,
            args.batch_size,
            args.num_neighbors,
            args.checkpoint,
            num_workers=args.num_workers,
            predict=args.predictions is not None and seed == seeds[-1],
        )
        for seed in seeds
    ]
    if rank > 0:
        return
    summary = {"dataset": task.name, "model": args.model, **summarise(results, labels)}
    if args.model == "han-metapaths":
        models = [result.model.cpu() for result in results]
        runs = [m.semantic_weights(recipe.task.data) for m in models if isinstance(m, HAN)]
        summary["semantic_weights"] = {
            kind[1]: statistics.fmean(run[kind] for run in runs) for kind in runs[0]
        }
    print(report(summary, labels, is_synthetic=not args.data and "synthetic" in task.name))
    if results[-1].predictions is not None:
        write_predictions(args.predictions, results[-1].predictions, results[-1].nodes)
    if args.plot:
        save_plots(args.plot, args.model, results[-1], recipe.task)
    if args.json:
        print(json.dumps(summary))


def main(argv: list[str] | None = None) -> None:
    try:
        _run(_parser().parse_args(argv))
    except ModuleNotFoundError as error:
        extra = _EXTRA_OF.get(error.name or "")
        cure = f"; it comes with the package's '{extra}' extra" if extra else ""
        sys.exit(f"error: {error}{cure}")
    except (ValueError, OSError, ImportError, MemoryError, FloatingPointError) as error:
        sys.exit(f"error: {error}")
    else:
        if dist.is_initialized():
            # Held until the group is gone. If Gloo's thread were the one to free it, and the last
            # sums with it, that thread would need the GIL while this one holds it and waits.
            barrier: Any = dist.barrier(async_op=True)
            barrier.wait()
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
