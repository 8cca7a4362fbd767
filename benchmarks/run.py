"""Checks every contender against ours, then times it. Linux only."""

import argparse
import json
import re
import statistics
import sys
from pathlib import Path

import torch

from benchmarks import report
from benchmarks.workers import SUITES, Workers, contend, describe, weigh
from pyg_hetero_ext import __version__

_NOT_WEIGHED = ("DGL", report.BLOCKS, report.DENSE)
_CLOSE = 1.5  # A peer that is this much slower than another in the first round is not timed again.


def _arguments():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--device", choices=list(SUITES), default="cpu")
    parser.add_argument("--suite", choices=list(SUITES), help="default: the device's own cases")
    parser.add_argument("--only", default="", help="a pattern for 'group: title'")
    parser.add_argument("--contenders", default="", help="a pattern for the peers' names")
    parser.add_argument("--dgl", metavar="PYTHON", help="an interpreter that has DGL, for the CPU")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, help="of timing per contender and round")
    parser.add_argument("--rounds", type=int, default=2, help="passes over the whole suite")
    parser.add_argument("--out", type=Path, help="a file for all figures, as JSON")
    parser.add_argument("--resume", action="store_true", help="keep the figures that --out has")
    args = parser.parse_args()
    if args.resume and not (args.out and args.out.exists()):
        parser.error("--resume needs --out to name the file of an earlier run")
    args.suite = args.suite or args.device
    args.seconds = args.seconds or (0.15 if args.device == "cuda" else 0.4)
    args.dtypes = [torch.float32, *[torch.bfloat16] * (args.suite == "cuda")]
    return args


class Run:
    """The chosen cases in each dtype, and their figures, which are saved after every contender."""

    def __init__(self, args):
        self.args, self.cases, self.workers = args, SUITES[args.suite](), Workers(args)
        chosen = [
            index
            for index, case in enumerate(self.cases)
            if re.search(args.only, f"{case.group}: {case.title}")
        ]
        machine, floors = self.workers.run(describe, chosen)
        self.rows = {
            (index, dtype): {
                "group": self.cases[index].group,
                "title": self.cases[index].title,
                "dtype": str(dtype)[6:],
                "floor_ms": floors.get((index, dtype)),
                "figures": {name: {} for name in self._contenders(self.cases[index])},
            }
            for index in chosen
            for dtype in args.dtypes
            if dtype == torch.bfloat16 or not self.cases[index].captured
        }
        self.results = {"release": __version__, "machine": machine, "rows": [*self.rows.values()]}
        self.references = {}
        if args.resume:
            self._resume(json.loads(args.out.read_text()))

    def _resume(self, saved):
        def outline(results):
            rows = [(row["title"], row["dtype"], [*row["figures"]]) for row in results["rows"]]
            return results["release"], results["machine"].split(";")[:2], rows

        if outline(saved) != outline(self.results):
            sys.exit(f"{self.args.out} is of another release, machine or choice of cases")
        self.results, self.rows = saved, dict(zip(self.rows, saved["rows"]))

    def _contenders(self, case):
        names = case.contenders + ["DGL"] * bool(self.args.dgl and case.for_dgl)
        return [name for name in names if name == "ours" or re.search(self.args.contenders, name)]

    def tasks(self, done):
        """The contenders that have been timed ``done`` times, and have not failed."""
        return [
            (*key, name)
            for key, row in self.rows.items()
            for name, figures in row["figures"].items()
            if len(figures.get("rounds", ())) == done and "failure" not in figures
        ]

    def warm_up(self, tasks):
        """Fills Triton's and Inductor's caches in parallel, while nothing is being timed."""
        if self.args.device == "cuda":
            with self.workers.start(8) as pool:
                for index, dtype, name in tasks:
                    if (name == "ours" or "compiled" in name) and not self.cases[index].captured:
                        pool.submit(contend, self.args, index, dtype, 0, name, None)

    def matters(self, index, dtype, name):
        """Whether more rounds of this contender could change a figure in the tables."""
        row = self.rows[index, dtype]
        own, peer = row["figures"][name], report.best(row, "ms")
        return not (report.is_peer(name) and own["ms"] > _CLOSE * peer[1])

    def _reference(self, index, name):
        """The float32 results of the first contender that must agree with this one."""
        case = self.cases[index]
        key = (case.title, name in case.apart)
        if key not in self.references:
            first = case.apart[0] if key[1] else "ours"
            found = self.workers.run(contend, index, torch.float32, 0, first, None)
            self.references[key] = found[1]
        return self.references[key]

    def time(self, index, dtype, name):
        case, figures = self.cases[index], self.rows[index, dtype]["figures"][name]
        reference, rounds = self._reference(index, name), figures.get("rounds", [])
        found, _ = self.workers.run(contend, index, dtype, self.args.seconds, name, reference)
        figures |= found
        if "ms" in found:
            if case.weigh and not rounds and name not in _NOT_WEIGHED:
                figures |= self.workers.run(weigh, index, dtype, name)[0]
            figures["rounds"] = [*rounds, found["ms"]]
            figures["ms"] = statistics.median(figures["rounds"])
        print(".", end="", file=sys.stderr, flush=True)
        if self.args.out:  # Replaced whole, so that a run that is killed leaves a valid file.
            partial = self.args.out.with_suffix(".partial")
            partial.write_text(json.dumps(self.results, indent=1) + "\n")
            partial.replace(self.args.out)


def main():
    run = Run(_arguments())
    for is_compiled in (False, True):  # Compiling is slow, so all eager figures come first.
        tasks = [task for task in run.tasks(0) if ("compiled" in task[2]) == is_compiled]
        run.warm_up(tasks)
        for task in tasks:
            run.time(*task)
    for done in range(1, run.args.rounds):
        for task in [task for task in run.tasks(done) if run.matters(*task)]:
            run.time(*task)
    print(f"\n{report.tables(run.results)}")
    sys.exit(int(report.has_faults(run.results)))
