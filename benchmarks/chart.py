"""The README's chart: python -m benchmarks.chart RESULTS.json IMAGE.png"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.report import speedup, spread

# By kind of work, each bar's label and the title of its row.
BARS = {
    "one R-GCN layer, forward and backward": {
        "R-GCN on AIFB": "AIFB, 64 to 64",
        "R-GCN on FB15k-237": "FB15k-237, 100 to 100",
    },
    "a training step on DBLP": {
        "SAGE, bags of words": "SAGE, DBLP, bags of words",
        "SAGE, dense features": "SAGE, DBLP, width 128",
        "GAT, bags of words": "GAT, DBLP, bags of words",
        "GAT, dense features": "GAT, DBLP, width 128",
        "HAN, bags of words": "HAN, DBLP, bags of words",
        "HAN, dense features": "HAN, DBLP, width 128",
        "HAN on meta-paths": "HAN on APA, APCPA, APTPA",
        "HGT, dense features": "HGTConv, DBLP",
        "GATv2, dense features": "GATv2Conv, DBLP",
    },
    "a training step on a new synthetic batch": {
        "SAGE, sampled": "like mag, 1,024 seeds, SAGE",
        "GAT, sampled": "like mag, 1,024 seeds, GAT",
        "SAGE, 16 small graphs": "DataLoader, 16 small graphs",
    },
}


def draw(results):
    rows = {row["title"]: row for row in results["rows"]}
    figure = Figure(figsize=(8, 5), layout="constrained")
    panel = figure.subplots()
    for kind, titles in BARS.items():
        own = [rows[title] for title in titles.values()]
        gains = [speedup(row) for row in own]
        errors = [[abs(end - speedup(row)) for end in spread(row)] for row in own]
        bars = panel.barh(list(titles), gains, xerr=list(zip(*errors)), label=kind)
        panel.bar_label(bars, fmt="%.1fx", padding=4)
    panel.axvline(1, color="black", linewidth=0.8)
    panel.set_xlabel("times as fast as the fastest peer, from the import alone (lines: the spread)")
    panel.margins(x=0.1, y=0.02)
    panel.invert_yaxis()
    panel.spines[["top", "right"]].set_visible(False)
    panel.legend(loc="lower right", frameon=False)
    return figure


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text())).savefig(sys.argv[2], dpi=110)
