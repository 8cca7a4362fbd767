"""Checks, times and weighs one contender."""

import ctypes
import gc
import re
import statistics
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F

# One ReLU on the other side of zero moves a gradient by 1e-3; bfloat16 puts many of them there.
TOLERANCE = {torch.float32: 5e-3, torch.bfloat16: 0.15}
SAMPLE = 50_000
_HAS_FUSED_ADAM = torch.__version__ >= "2.4"  # DGL brings an older torch.


class Trial(NamedTuple):
    """``forward`` runs ``model``. With ``labels``, (rows, classes), a step includes Adam's."""

    model: torch.nn.Module
    forward: Callable[[], torch.Tensor]
    inputs: tuple[torch.Tensor, ...] = ()
    labels: tuple[torch.Tensor, torch.Tensor] | None = None
    inference: bool = False


def seeded(name, *shape, like):
    """Every contender gets the same numbers under the same name."""
    generator = torch.Generator(like.device).manual_seed(zlib.crc32(name.encode()))
    return torch.randn(shape, generator=generator, device=like.device).to(like.dtype)


def parameter_shapes(model):
    return {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}


def results_of(trial):
    """Samples of the output and of every gradient, with weights that follow from their names."""
    trial.model.eval()
    if any(map(torch.nn.parameter.is_lazy, trial.model.parameters())):
        with torch.no_grad():
            trial.forward()
    named = {n: p for n, p in trial.model.named_parameters() if not torch.nn.parameter.is_lazy(p)}
    for name, parameter in named.items():
        parameter.data = 0.1 * seeded(name, *parameter.shape, like=parameter)
    with torch.set_grad_enabled(not trial.inference):
        found = {"output": trial.forward()}
    if not trial.inference:
        found["output"].backward(seeded("gradient", *found["output"].shape, like=found["output"]))
        named |= {f"input {at}": t for at, t in enumerate(trial.inputs)}
        found |= {name: t.grad for name, t in named.items() if t.grad is not None}
    return {
        name: t.detach().flatten()[:: t.numel() // SAMPLE | 1].double().cpu().numpy()
        for name, t in found.items()
    }


def difference(found, reference):
    """The larger relative error: of the output, or of the gradients that both have."""
    gradients = sorted(found.keys() & reference.keys() - {"output"})
    errors = []
    for names in filter(None, (["output"], gradients)):
        wrong = sum(((found[name] - reference[name]) ** 2).sum() for name in names)
        errors.append((wrong / sum((reference[name] ** 2).sum() for name in names)) ** 0.5)
    return float(torch.tensor(errors).max())


def _gradient_for(trial):
    """That of the output, for a step that has a backward pass but no loss."""
    if trial.labels or trial.inference:
        return None
    return torch.randn_like(trial.forward().detach())


def make_step(trial, grad, captured=False):
    model = trial.model.train(not trial.inference)
    if trial.inference:
        return torch.no_grad()(trial.forward)
    tensors = [*model.parameters(), *trial.inputs]
    optimizer = trial.labels and torch.optim.Adam(
        model.parameters(), 0.001, weight_decay=0.001, fused=_HAS_FUSED_ADAM, capturable=captured
    )

    def step():
        out = trial.forward()
        if optimizer:
            F.cross_entropy(out[trial.labels[0]], trial.labels[1]).backward()
            optimizer.step()
        else:
            out.backward(grad)
        for tensor in tensors:
            tensor.grad = None

    if not captured:
        return step
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        step()
    graph.keeps_alive = step
    return graph.replay


def milliseconds(step, device, seconds):
    """The median over batches of steps; a GPU is waited for at the end of each batch."""

    def timed(count):
        start = time.perf_counter()
        for _ in range(count):
            step()
        if device.type == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / count

    timed(1)  # It may compile, or build a plan.
    once = timed(1)
    count = max(round(seconds / 15 / once), 1)
    batches = max(min(round(seconds / once / count), 14), 2)
    return 1000 * statistics.median([once, *(timed(count) for _ in range(batches))])


def _resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def weigh(build, device, dtype):
    """The peak megabytes above the inputs, over two steps of which the first builds the plan.

    On the CPU this needs a new process, or blocks that earlier work freed would blur the count.
    """
    if device.type == "cpu":
        libc = ctypes.CDLL("libc.so.6")
        libc.mallopt(-3, 2**16)  # M_MMAP_THRESHOLD: freed tensors go straight back to the system.
    trial = build(device, dtype)
    grad = _gradient_for(trial)
    make_step(trial, grad)()  # Loads the kernels.
    trial = build(device, dtype)
    step = make_step(trial, grad)
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    else:
        libc.malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        before = _resident("VmRSS")
    step()
    step()
    peak = torch.cuda.max_memory_allocated() if device.type == "cuda" else _resident("VmHWM")
    return {"mb": (peak - before) / 1e6}, None


def measure(build, device, dtype, reference, seconds, captured):
    """Returns the figures and the checked results. With ``seconds`` of zero it only checks."""
    trial = build(device, dtype)
    found = results_of(trial)
    figures = {"error": difference(found, reference or found)}
    if not figures["error"] <= TOLERANCE[dtype]:
        figures["note"] = f"off by {figures['error']:.0%}"
        if dtype == torch.float32:  # Peers that add in bfloat16 lose hubs' sums, but are timed.
            return {"failure": f"results differ by {figures['error']:.1e}"}, None
    if seconds:
        step = make_step(trial, _gradient_for(trial), captured)
        figures["ms"] = milliseconds(step, device, seconds)
        if device.type == "cuda" and not captured:
            with torch.autograd.set_multithreading_enabled(False):
                figures["one_thread_ms"] = milliseconds(step, device, seconds)
    return figures, found


def guarded(function, *arguments):
    """The figures and results of ``function``, or the way in which it failed."""
    try:
        return function(*arguments)
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, MemoryError) or re.search("out of memory|allocate memory", str(error)):
            return {"failure": "out of memory"}, None
        return {"failure": str(error).splitlines()[0][:80]}, None


def ceilings(device, dtype):
    """Each library's matmul rate (operations a second), and the copy bandwidth (bytes a second)."""
    size = 8192 if device.type == "cuda" else 2048
    a = torch.randn(size, size, device=device, dtype=dtype)
    source = torch.randn(size * size * 16, device=device)
    out, copy = torch.empty_like(a), torch.empty_like(source)
    products = {"torch.mm": lambda: torch.mm(a, a, out=out)}
    if device.type == "cpu" and dtype == torch.float32 and torch.backends.mkldnn.is_available():
        blocked = a.to_mkldnn()
        products["oneDNN"] = lambda: F.linear(blocked, blocked)
    rates = {name: 2e3 * size**3 / milliseconds(run, device, 0.3) for name, run in products.items()}
    return rates, 2e3 * source.nbytes / milliseconds(lambda: copy.copy_(source), device, 0.3)
