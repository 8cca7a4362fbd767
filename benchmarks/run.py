"""Checks every contender against ours, then times it. Linux only."""

import argparse
import gc
import json
import multiprocessing
import re
import resource
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import cache, partial
from importlib import metadata
from pathlib import Path

import psutil
import torch

from benchmarks import dgl_peer, graphs, report
from benchmarks.cases import SUITES
from benchmarks.measure import ceilings, guarded, measure, weigh

_NOT_WEIGHED = ("DGL", report.BLOCKS, report.DENSE)


def _setup(device, threads):
    warnings.simplefilter("ignore")
    if device == "cuda":  # The default stream cannot be captured.
        torch.cuda.set_stream(torch.cuda.Stream())
    else:  # A peer that wants too much then fails alone, and is not killed at random.
        torch.set_num_threads(threads)
        # Freeing this makes glibc keep smaller blocks for reuse, as it does in any long program.
        torch.empty(31 * 2**20, dtype=torch.uint8)
        limit = psutil.virtual_memory().available + psutil.Process().memory_info().vms
        resource.setrlimit(resource.RLIMIT_AS, (limit - 2**30, limit - 2**30))


def _contend(args, index, dtype, seconds, contender, reference):
    case = SUITES[args.suite]()[index]
    if contender == "DGL":
        return dgl_peer.contend(args.dgl, case.for_dgl(), reference, seconds)
    return _try(args, measure, case, contender, dtype, reference, seconds, case.captured)


def _weigh(args, index, dtype, contender):
    return _try(args, weigh, SUITES[args.suite]()[index], contender, dtype)


def _try(args, method, case, contender, *setting):
    torch._dynamo.reset()
    outcome = guarded(method, partial(case.build, contender), torch.device(args.device), *setting)
    if args.device == "cuda":
        gc.collect(1)
        torch.cuda.empty_cache()
    return outcome


def _describe(args, chosen):
    """Converts the data, and measures the machine's ceilings and each case's least work."""
    cases = SUITES[args.suite]()
    graphs.dblp()
    for name in graphs.KNOWLEDGE_GRAPHS:
        graphs.knowledge_graph(name)
    if args.device == "cuda":
        name = torch.cuda.get_device_name()
    else:
        name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
        name += f", {args.threads} threads"
    installed = {d.name.lower().replace("-", "_"): d.version for d in metadata.distributions()}
    packages = ("torch", "torch_geometric", "pyg_lib", "torch_scatter", "numba", "triton")
    versions = ", ".join(f"{p} {installed[p]}" for p in packages if p in installed)
    limits = {dtype: ceilings(torch.device(args.device), dtype) for dtype in args.dtypes}
    rates = "; ".join(
        f"{str(d)[6:]} matmul {r / 1e12:.3g} TFLOP/s, copy {b / 1e9:.0f} GB/s"
        for d, (r, b) in limits.items()
    )
    counted = cache(lambda work: work())
    work = {index: counted(cases[index].work) for index in chosen if cases[index].work}
    floors = {
        (index, dtype): 1000 * max(operations / rate, elements * dtype.itemsize / bandwidth)
        for index, (operations, elements) in work.items()
        for dtype, (rate, bandwidth) in limits.items()
    }
    return f"{name}; {versions}; {rates}", floors


class Workers:
    """On the CPU each task gets a new process. On a GPU, where starting one is slow, they share."""

    def __init__(self, args):
        self.args, self.pool = args, None
        self.context = multiprocessing.get_context(
            "forkserver" if args.device == "cpu" else "spawn"
        )
        self.context.set_forkserver_preload(["benchmarks.cases"])

    def start(self, count=1):
        return ProcessPoolExecutor(
            count, self.context, _setup, (self.args.device, self.args.threads)
        )

    def run(self, function, *arguments):
        self.pool = self.pool or self.start()
        try:
            return self.pool.submit(function, self.args, *arguments).result()
        except BrokenProcessPool:
            self.pool = None
            return {"failure": "its process died"}, None
        finally:
            if self.pool and self.args.device == "cpu":
                self.pool = self.pool.shutdown()


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--device", choices=list(SUITES), default="cpu")
    parser.add_argument("--suite", choices=list(SUITES), help="default: the device's own cases")
    parser.add_argument("--only", default="", help="a pattern for 'group: title'")
    parser.add_argument("--contenders", default="", help="a pattern for the peers' names")
    parser.add_argument("--dgl", metavar="PYTHON", help="an interpreter that has DGL, for the CPU")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, help="of timing per contender")
    parser.add_argument("--out", type=Path, help="a file for all figures, as JSON")
    args = parser.parse_args()
    args.suite = args.suite or args.device
    cuda = args.device == "cuda"
    args.dtypes = [torch.float32, torch.bfloat16] if cuda else [torch.float32]
    cases, workers = SUITES[args.suite](), Workers(args)
    chosen = {
        index: [
            name
            for name in case.contenders + ["DGL"] * bool(args.dgl and case.for_dgl)
            if name == "ours" or re.search(args.contenders, name)
        ]
        for index, case in enumerate(cases)
        if re.search(args.only, f"{case.group}: {case.title}")
    }
    if cuda:  # Fills Triton's and Inductor's caches in parallel, before anything is timed.
        with workers.start(8) as pool:
            for index, names in chosen.items():
                warmed = [name for name in names if name == "ours" or "compiled" in name]
                for name in () if cases[index].captured else warmed:
                    for dtype in args.dtypes:
                        pool.submit(_contend, args, index, dtype, 0, name, None)
    machine, floors = workers.run(_describe, list(chosen))
    results, references = {"machine": machine, "rows": []}, {}
    for dtype in args.dtypes:
        for index, names in chosen.items():
            case, figures = cases[index], {}
            seconds = args.seconds or case.seconds or (0.15 if cuda else 1.5)
            if case.captured and dtype != torch.bfloat16:
                continue
            for name in names:
                key = (case.title, name in case.apart)
                reference = references.get(key)  # the first contender's, in float32
                figures[name], found = workers.run(_contend, index, dtype, seconds, name, reference)
                references[key] = reference or found
                if case.weigh and "ms" in figures[name] and name not in _NOT_WEIGHED:
                    figures[name] |= workers.run(_weigh, index, dtype, name)[0]
            row = {"group": case.group, "title": case.title, "dtype": str(dtype)[6:]}
            results["rows"].append(
                row | {"floor_ms": floors.get((index, dtype)), "figures": figures}
            )
            print(".", end="", file=sys.stderr, flush=True)
            if args.out:
                args.out.write_text(json.dumps(results, indent=1) + "\n")
    print(f"\n{report.tables(results)}")
    failures = [f.get("failure", "") for row in results["rows"] for f in row["figures"].values()]
    ours_failed = any(
        {"failure", "note"} & row["figures"].get(name, {}).keys()
        for row in results["rows"]
        for name in ("ours", report.PLANS)
    )
    sys.exit(int(ours_failed or any("differ" in failure for failure in failures)))
