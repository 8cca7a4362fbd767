"""Markdown tables from a run's figures: python -m benchmarks.report RESULTS.json"""

import json
import statistics
import sys
from collections import defaultdict
from itertools import cycle
from pathlib import Path

COMPILED, TARGETS = "PyG, compiled", "ours, targets"
# Contenders on mini-batches that compute only what reaches the seeds. They get their own columns.
PLANS, BLOCKS = "ours, layer_plans", "PyG, blocks"
READY = "ours, AddLayerPlans"  # The plans come ready, as from a loader's workers.
# One weight for all rows: no peer, but a measure of what types cost.
DENSE = "dense matmul"
TITLES = {
    "rgcn": "One R-GCN layer",
    "steps": "A training step on a whole graph",
    "sampled": "A training step on a new batch",
    "zoo": "A training step of two layers of width 64",
    "linear": "HeteroLinear of width 64",
    "subclasses": "Subclasses of width 64, on graphs with hubs",
    "small": "Graphs of 8 nodes and 10 edges a type, at width 16",
    "wide": "Other shapes and uses",
    "scaling": "One R-GCN layer, by the number of edges",
    "compile": "Our layers under torch.compile",
    "new graph": "One R-GCN layer on a new graph",
    "segments": "segment_matmul",
    "captured": "Both sides captured in CUDA graphs",
}


def is_peer(name):
    return not name.startswith("ours") and name not in (BLOCKS, DENSE)


def best(row, key):
    """The peer with the least ``key``, and that value."""
    peers = {name: f[key] for name, f in row["figures"].items() if key in f and is_peer(name)}
    return min(peers.items(), key=lambda item: item[1], default=None)


def speedup(row, key="ms", name="ours"):
    ours, peer = row["figures"].get(name, {}), best(row, key)
    return peer[1] / ours[key] if peer and key in ours else None


def spread(row, name="ours"):
    """The least and the greatest speed-up of a single round, or of their medians."""
    ours, peer = (row["figures"][own].get("rounds", ()) for own in (name, best(row, "ms")[0]))
    ratios = [speedup(row, name=name), *(theirs / own for theirs, own in zip(cycle(peer), ours))]
    return min(ratios), max(ratios)


def has_faults(results):
    """Whether one of ours failed, or an eager peer's result in float32 differs from ours."""
    return any(
        ("differ" in figures.get("failure", "") and "compiled" not in name)
        or (name.startswith("ours") and figures.keys() & {"failure", "note"})
        for row in results["rows"]
        for name, figures in row["figures"].items()
    )


def _gain(row, name="ours"):
    low, high = spread(row, name)
    return f"{speedup(row, name=name):.1f}x" + (f" ({low:.1f} to {high:.1f})" if low < high else "")


def _number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _cells(row):
    ours, peer, leanest = row["figures"]["ours"], best(row, "ms"), best(row, "mb")
    cells = {"case": row["title"], "ours, ms": _number(ours["ms"]) if "ms" in ours else ""}
    for name, figures in row["figures"].items():
        if name.startswith("ours, ") and "ms" in figures:
            cells[f"{name[6:]}, ms"] = _number(figures["ms"])
    if speedup(row):
        cells["fastest peer, ms"] = f"{peer[0]} {_number(peer[1])}"
        cells["speed-up"] = _gain(row)
    plans, blocks = (row["figures"].get(name, {}) for name in (PLANS, BLOCKS))
    for name, column in (
        (PLANS, "with plans"),
        (READY, "with ready plans"),
        (TARGETS, "with targets"),
    ):
        if speedup(row, name=name):
            cells[column] = _gain(row, name)
    if COMPILED in row["figures"]:
        for name in ("PyG", COMPILED):
            if "ms" in (figures := row["figures"].get(name, {})):
                cells[f"{name}, ms"] = _number(figures["ms"])
    if "ms" in plans and "ms" in blocks:
        cells["PyG on blocks, ms"] = _number(blocks["ms"])
        cells["plans over blocks"] = f"{blocks['ms'] / plans['ms']:.1f}x"
    if "ms" in ours and "ms" in (dense := row["figures"].get(DENSE, {})):
        cells["dense matmul, ms"] = _number(dense["ms"])
        cells["ours / dense"] = f"{ours['ms'] / dense['ms']:.2f}"
    if one_thread := speedup(row, "one_thread_ms"):
        cells["on one thread"] = f"{one_thread:.1f}x"
    if row["floor_ms"] and "ms" in ours:
        cells["ours / floor"] = f"{ours['ms'] / row['floor_ms']:.1f}"
    if "mb" in ours:
        cells["ours, MB"] = _number(ours["mb"])
        if "mb" in plans:
            cells["with plans, MB"] = _number(plans["mb"])
        if leanest:
            cells["leanest peer, MB"] = _number(leanest[1])
    remarks = {
        name: f.get("failure") or f.get("note") if f else "not reached"
        for name, f in row["figures"].items()
    }
    notes = "; ".join(f"{name}: {remark}" for name, remark in remarks.items() if remark)
    return cells | ({"notes": notes} if notes else {})


def tables(results):
    lines = [
        f"# Figures of release {results['release']}",
        "",
        f"{results['machine']}.",
        "",
        "[The manual](../../docs/performance.md#method) explains the method and the columns.",
    ]
    groups = defaultdict(list)
    for row in results["rows"]:
        groups[row["group"], row["dtype"]].append(row)
    for (group, dtype), rows in groups.items():
        cells = [_cells(row) for row in rows]
        columns = sorted(dict.fromkeys(name for row in cells for name in row), key="notes".__eq__)
        lines += [
            "",
            f"## {TITLES[group]}, {dtype}",
            "",
            f"| {' | '.join(columns)} |",
            "|---" * len(columns) + "|",
        ]
        lines += [f"| {' | '.join(row.get(name, '') for name in columns)} |" for row in cells]
        if ratios := list(filter(None, map(speedup, rows))):
            mean = statistics.geometric_mean(ratios)
            lines += ["", f"Geometric mean {mean:.1f}x, least {min(ratios):.2f}x."]
        if ratios := list(filter(None, (speedup(row, "one_thread_ms") for row in rows))):
            mean = statistics.geometric_mean(ratios)
            lines[-1] += f" On one thread {mean:.1f}x and {min(ratios):.2f}x."
    return "\n".join(lines)


if __name__ == "__main__":
    print(tables(json.loads(Path(sys.argv[1]).read_text())))
