"""Markdown tables and a chart from the figures: python -m benchmarks.report JSON... [PNG]."""

import json
import statistics
import sys
from itertools import groupby
from pathlib import Path

# Contenders on mini-batches that compute only what reaches the seeds. They get their own columns.
PLANS, BLOCKS = "ours, layer_plans", "PyG, blocks"
# One weight for all rows: no peer, but a measure of what types cost.
DENSE = "dense matmul"


def _best(row, key):
    """The peer with the least ``key``, and that value."""
    peers = {n: f[key] for n, f in row["figures"].items() if key in f and not n.startswith("ours")}
    peers = {name: value for name, value in peers.items() if name not in (BLOCKS, DENSE)}
    return min(peers.items(), key=lambda item: item[1], default=None)


def speedup(row, key="ms"):
    ours, peer = row["figures"]["ours"], _best(row, key)
    return peer[1] / ours[key] if peer and key in ours else None


def _number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _cells(row):
    ours, peer, leanest = row["figures"]["ours"], _best(row, "ms"), _best(row, "mb")
    cells = {"case": row["title"], "ours, ms": _number(ours["ms"]) if "ms" in ours else ""}
    for name, figures in row["figures"].items():
        if name.startswith("ours, ") and "ms" in figures:
            cells[f"{name[6:]}, ms"] = _number(figures["ms"])
    if speedup(row):
        cells["fastest peer, ms"] = f"{peer[0]} {_number(peer[1])}"
        cells["speed-up"] = f"{speedup(row):.1f}x"
    plans, blocks = (row["figures"].get(name, {}) for name in (PLANS, BLOCKS))
    if "ms" in plans and peer:
        cells["with plans"] = f"{peer[1] / plans['ms']:.1f}x"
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
    remarks = {name: f.get("failure") or f.get("note") for name, f in row["figures"].items()}
    notes = "; ".join(f"{name}: {remark}" for name, remark in remarks.items() if remark)
    return cells | ({"notes": notes} if notes else {})


def tables(results):
    lines = [results["machine"]]
    for (group, dtype), rows in groupby(results["rows"], lambda row: (row["group"], row["dtype"])):
        rows = list(rows)
        cells = [_cells(row) for row in rows]
        columns = list(dict.fromkeys(name for row in cells for name in row))
        lines += [
            "",
            f"### {group}, {dtype}",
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


def chart(runs, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8 * len(runs), 5), layout="constrained")
    for panel, results in zip(figure.subplots(1, len(runs), squeeze=False)[0], runs):
        rows = [
            r
            for r in results["rows"]
            if r["group"] in ("rgcn", "steps") and r["dtype"] == "float32" and speedup(r)
        ]
        colours = ["C0" if row["group"] == "rgcn" else "C1" for row in rows]
        bars = panel.barh([row["title"] for row in rows], list(map(speedup, rows)), color=colours)
        panel.bar_label(bars, fmt="%.1fx", padding=3)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set(title=results["machine"].split(";")[0], xlabel="times the fastest peer, float32")
        panel.margins(x=0.15)
        panel.invert_yaxis()
        panel.spines[["top", "right"]].set_visible(False)
    figure.legend(
        [bars[0], bars[-1]],
        ["one R-GCN layer, forward and backward", "a training step (DBLP unless named)"],
        loc="outside lower center",
        ncols=2,
        frameon=False,
    )
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    runs = [json.loads(Path(name).read_text()) for name in sys.argv[1:] if name.endswith(".json")]
    print("\n\n".join(map(tables, runs)))
    if not sys.argv[-1].endswith(".json"):
        chart(runs, sys.argv[-1])
