"""The results of the command's runs, for ``--json`` and for reading."""

import statistics
from typing import Any

from pyg_hetero_ext.experiments.labels import METRIC_TITLES, Labels
from pyg_hetero_ext.experiments.training import Result


def summarise(results: list[Result], labels: Labels) -> dict[str, Any]:
    """Means over the runs. A score is ``None`` if there were no nodes to take it on."""
    main, *others = labels.metric_names

    def over_runs(statistic: Any, part: str, name: str) -> float | None:
        scores = [result.metrics[part][name] for result in results if part in result.metrics]
        return statistic(scores) if scores else None

    def spread(scores: list[float]) -> float | None:
        return statistics.stdev(scores) if len(scores) > 1 else None

    return {
        f"test_{main}": over_runs(statistics.fmean, "test", main),
        f"test_{main}_std": over_runs(spread, "test", main),
        **{name: over_runs(statistics.fmean, "test", name) for name in others},
        f"val_{main}": over_runs(statistics.fmean, "val", main),
        "best_epochs": [result.best_epoch for result in results],
        "step_ms": statistics.median(result.step_ms for result in results),
        "backend": results[0].backend,
        "label_kind": labels.kind,
        "nodes": {part: len(ids) for part, ids in results[0].nodes.items()},
    }


def report(summary: dict[str, Any], labels: Labels, is_synthetic: bool) -> str:
    main, *others = labels.metric_names
    spread, runs = summary[f"test_{main}_std"], len(summary["best_epochs"])

    def shown(key: str) -> str:
        score = summary[key]
        return "none" if score is None else format(score, ".6g" if labels.kind == "real" else ".2%")

    unknown = int((~labels.known).sum())
    rows = {
        "data": summary["dataset"] + " (generated, with DBLP's schema)" * is_synthetic,
        "labels": f"{labels}" + f"; unknown for {unknown} nodes" * (unknown > 0),
        "nodes": ", ".join(f"{count} {part}" for part, count in summary["nodes"].items()),
        "model": summary["model"],
        "tested epoch": ", ".join(map(str, summary["best_epochs"])),
        f"test {METRIC_TITLES[main]}": shown(f"test_{main}")
        + ("" if spread is None else f" +- {shown(f'test_{main}_std')} over {runs} seeds"),
        **{METRIC_TITLES[name]: shown(name) for name in others},
        "time per step": f"{summary['step_ms']:.1f} ms",
        "back end": summary["backend"],
    }
    if "semantic_weights" in summary:
        rows["meta-paths"] = ", ".join(
            f"{k} {w:.2f}" for k, w in summary["semantic_weights"].items()
        )
    return "\n".join(f"{name:15}{value}" for name, value in rows.items())
