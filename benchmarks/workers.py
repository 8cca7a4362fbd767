"""The processes in which contenders run, and the tasks that they are given."""

import gc
import multiprocessing
import re
import resource
import warnings
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import cache, partial
from importlib import metadata
from pathlib import Path

import psutil
import torch

from benchmarks import cpu_suite, cuda_suite, dgl_peer, graphs, measure

SUITES = {"cpu": cpu_suite.cases, "cuda": cuda_suite.cases}


def _setup(device, threads):
    warnings.simplefilter("ignore")
    torch.set_num_threads(threads)
    if device == "cuda":  # The default stream cannot be captured.
        torch.cuda.set_stream(torch.cuda.Stream())
    else:
        # Freeing this makes glibc keep smaller blocks for reuse, as it does in any long program.
        torch.empty(31 * 2**20, dtype=torch.uint8)
        # A peer that wants too much then fails alone, and is not killed at random.
        limit = psutil.virtual_memory().available + psutil.Process().memory_info().vms
        resource.setrlimit(resource.RLIMIT_AS, (limit - 2**30, limit - 2**30))


def contend(args, index, dtype, seconds, contender, reference):
    case = SUITES[args.suite]()[index]
    if contender == "DGL":
        return dgl_peer.contend(args.dgl, case.for_dgl(), reference, seconds)
    captured = case.captured and args.device == "cuda"
    return _try(args, measure.measure, case, contender, dtype, reference, seconds, captured)


def weigh(args, index, dtype, contender):
    return _try(args, measure.weigh, SUITES[args.suite]()[index], contender, dtype)


def _try(args, method, case, contender, *setting):
    torch._dynamo.reset()
    build = partial(case.build, contender)
    outcome = measure.guarded(method, build, torch.device(args.device), *setting)
    if args.device == "cuda":
        gc.collect(1)
        torch.cuda.empty_cache()
    return outcome


def _processor(threads):
    """Virtual machines hide the processor's generation from its name, but not from its family."""
    info = Path("/proc/cpuinfo").read_text()
    fields = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)", info, re.M))
    name, vectors = fields.pop("model name", "CPU"), torch.backends.cpu.get_cpu_capability()
    return ", ".join([name, *map(" ".join, fields.items()), vectors, f"{threads} threads"])


def describe(args, chosen):
    """Converts the data, and measures the machine's ceilings and each case's least work."""
    cases = SUITES[args.suite]()
    graphs.dblp()
    for name in graphs.KNOWLEDGE_GRAPHS:
        graphs.knowledge_graph(name)
    name = torch.cuda.get_device_name() if args.device == "cuda" else _processor(args.threads)
    installed = {d.name.lower().replace("-", "_"): d.version for d in metadata.distributions()}
    packages = ("torch", "torch_geometric", "pyg_lib", "torch_scatter", "numba", "triton")
    parts = [name, ", ".join(f"{p} {installed[p]}" for p in packages if p in installed)]
    counted, floors = cache(lambda work: work()), {}
    for dtype in args.dtypes:
        rates, bandwidth = measure.ceilings(torch.device(args.device), dtype)
        listed = ", ".join(f"{name} {rate / 1e12:.3g} TFLOP/s" for name, rate in rates.items())
        parts.append(f"{str(dtype)[6:]} {listed}, copy {bandwidth / 1e9:.0f} GB/s")
        for index in [index for index in chosen if cases[index].work]:
            operations, elements = counted(cases[index].work)
            seconds = max(operations / max(rates.values()), elements * dtype.itemsize / bandwidth)
            floors[index, dtype] = 1000 * seconds
    return "; ".join(parts), floors


class Workers:
    """On the CPU each task gets a new process. On a GPU, where starting one is slow, they share."""

    def __init__(self, args):
        self.args, self.pool = args, None
        self.context = multiprocessing.get_context(
            "forkserver" if args.device == "cpu" else "spawn"
        )
        self.context.set_forkserver_preload([__name__])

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
