"""The command line: ``python -m pyg_hetero_ext train``, and ``check``."""

import argparse
import json
import os
import re
import statistics
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from pyg_hetero_ext.checks import check_positive
from pyg_hetero_ext.diagnosis import check
from pyg_hetero_ext.experiments.batches import rank_and_world
from pyg_hetero_ext.experiments.datasets import DATASETS, load_task
from pyg_hetero_ext.experiments.models import HAN
from pyg_hetero_ext.experiments.recipes import MODELS, make_recipe
from pyg_hetero_ext.experiments.training import Result, train

_EXTRA_OF = {"matplotlib": "plot", "sklearn": "plot", "rdflib": "rdf", "pandas": "rdf"}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m pyg_hetero_ext",
        description="train: trains a node classifier. "
        "check: compares every operator with float64 on --device.",
    )
    add = parser.add_argument
    add("command", nargs="?", choices=["train", "check"], default="train")
    add("--dataset", choices=DATASETS, default="synthetic")
    add("--model", choices=MODELS, default="rgcn")
    add("--root", metavar="DIR", help="the PyG data set's root (default: data/<set>)")
    add("--seed", type=int, default=0, metavar="N")
    add("--runs", type=int, default=1, metavar="N", help="train with N seeds, from --seed up")
    add("--epochs", type=int, metavar="N", help="default: the model's own number")
    add("--device", metavar="D", help="default: cuda if there is one, else cpu")
    add("--norm", choices=["sym", "node"], help="for rgcn, in place of the mean")
    add("--num-bases", type=int, metavar="N", help="for rgcn")
    add("--num-blocks", type=int, metavar="N", help="for rgcn")
    add("--batch-size", type=int, metavar="N", help="seed nodes a step, over all processes")
    add("--num-neighbors", type=int, default=10, metavar="N", help="per hop and edge type; -1: all")
    add("--num-workers", type=int, default=0, metavar="N", help="processes that sample batches")
    add("--checkpoint", type=Path, metavar="PATH", help="save each epoch; resume if it exists")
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


def _summary(results: list[Result]) -> dict[str, Any]:
    accuracies = [result.test_accuracy for result in results]
    validation = [result.val_accuracy for result in results if result.val_accuracy is not None]
    return {
        "test_accuracy": statistics.fmean(accuracies),
        "test_accuracy_std": statistics.stdev(accuracies) if len(results) > 1 else None,
        "macro_f1": statistics.fmean(result.macro_f1 for result in results),
        "val_accuracy": statistics.fmean(validation) if validation else None,
        "best_epochs": [result.best_epoch for result in results],
        "step_ms": statistics.median(result.step_ms for result in results),
        "backend": results[0].backend,
    }


def _report(summary: dict[str, Any]) -> str:
    spread, runs = summary["test_accuracy_std"], len(summary["best_epochs"])
    rows = {
        "data": summary["dataset"]
        + (" (generated, with DBLP's schema)" if "synthetic" in summary["dataset"] else ""),
        "model": summary["model"],
        "tested epoch": ", ".join(map(str, summary["best_epochs"])),
        "test accuracy": f"{summary['test_accuracy']:.2%}"
        + (f" +- {spread:.2%} over {runs} seeds" if runs > 1 else ""),
        "macro-F1": f"{summary['macro_f1']:.2%}",
        "time per step": f"{summary['step_ms']:.1f} ms",
        "back end": summary["backend"],
    }
    if "semantic_weights" in summary:
        rows["meta-paths"] = ", ".join(
            f"{k} {w:.2f}" for k, w in summary["semantic_weights"].items()
        )
    return "\n".join(f"{name:15}{value}" for name, value in rows.items())


def _run(args: argparse.Namespace) -> None:
    if args.command == "check":
        sys.exit(0 if check(_device(args.device)) else 1)
    check_positive("--runs", args.runs)
    check_positive("--num-neighbors", args.num_neighbors, lazy=True)
    if args.runs > 1 and args.checkpoint:
        raise ValueError(f"--checkpoint holds one run, but --runs is {args.runs}")
    if args.root and "synthetic" in args.dataset:
        raise ValueError("--root needs a --dataset that is read from files, such as dblp")
    if args.plot:  # Before training, so that a missing extra or a bad folder costs no run.
        from pyg_hetero_ext.experiments.plots import save_plots

        args.plot.mkdir(parents=True, exist_ok=True)
    device = _device(args.device)
    if dist.is_torchelastic_launched():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, world = rank_and_world()
    for turn in range(world):  # One at a time: the first downloads and processes the files.
        if turn == rank:
            task = load_task(args.dataset, args.root)
        if world > 1:
            dist.barrier()
    options = {name: getattr(args, name) for name in ("norm", "num_bases", "num_blocks")}
    recipe = make_recipe(args.model, task, **{k: v for k, v in options.items() if v is not None})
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
        )
        for seed in range(args.seed, args.seed + args.runs)
    ]
    if rank > 0:
        return
    summary = {"dataset": args.dataset, "model": args.model, **_summary(results)}
    if args.model == "han-metapaths":
        models = [result.model.cpu() for result in results]
        runs = [m.semantic_weights(recipe.task.data) for m in models if isinstance(m, HAN)]
        summary["semantic_weights"] = {
            kind[1]: statistics.fmean(run[kind] for run in runs) for kind in runs[0]
        }
    print(_report(summary))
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
    except (ValueError, OSError, ImportError, MemoryError) as error:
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
