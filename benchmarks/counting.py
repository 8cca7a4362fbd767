"""Counts the host's work for one step as if it ran on a GPU, using CPU tensors.

The Triton back end is chosen, with its policy, and its launches do nothing. So the floats of a step
are meaningless, but the host takes every turn that it would take on a GPU. The one result that it
reads back, that of sorting a graph, is supplied by the torch kernels while the count is paused.

- Calls: the ATen operators that reach the dispatcher below autograd, views included, plus launches.
  An upload counts as three, since on a GPU it also pins and copies. ``detach`` is left out:
  autograd issues one for each parameter and each saved output.
- Python: calls of Python functions, torch's and PyG's included; a launch is one.
- Nodes: autograd nodes behind the output, other than those that store a parameter's gradient.
- Waits: operations that need a device's result on the host, or block while they copy to it.
- Uploads: copies of tables from pinned memory, which do not block.
"""

import contextlib
import functools
import gc
import sys
from collections import Counter
from typing import NamedTuple
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pyg_hetero_ext import kernels
from pyg_hetero_ext.kernels import dense, torch_kernels

_WAITING_OPERATORS = {
    *("_local_scalar_dense", "equal", "is_nonzero", "nonzero", "masked_select", "bincount"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive"),
}
_WAITING_METHODS = {"tolist", "numpy", "cpu", "new_tensor"}


class Counts(NamedTuple):
    calls: int
    python: int
    nodes: int
    waits: int
    uploads: int
    launches: int


class _Tally(TorchDispatchMode):
    """Operators and launches by name, and Python calls by function."""

    def __init__(self):
        super().__init__()
        self.reset(())

    def reset(self, on_host):
        self.operators, self.launches, self.functions = Counter(), Counter(), Counter()
        self.waits, self.paused = Counter(), False
        self.on_host = {tensor.data_ptr() for tensor in on_host}

    def on_device(self, tensor):
        return torch.is_tensor(tensor) and tensor.data_ptr() not in self.on_host

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.overloadpacket.__name__, kwargs or {}
        if not self.paused and name != "detach":
            self.operators[name] += 1
            indices = args[1] if name in ("index", "index_put", "index_put_") else ()
            masked = any(index is not None and index.dtype == torch.bool for index in indices)
            unsized = name == "repeat_interleave" and kwargs.get("output_size") is None
            if (masked or unsized or name in _WAITING_OPERATORS) and self.on_device(args[0]):
                self.waits[name] += 1
        return function(*args, **kwargs)

    def profile(self, frame, event, function):
        if self.paused:
            return
        if event == "call" and frame.f_code.co_filename != __file__:
            self.functions[frame.f_code] += 1
        elif event == "c_call":
            name, owner = function.__name__, getattr(function, "__self__", None)
            makes = function in (torch.tensor, torch.from_numpy)
            makes = makes and frame.f_code is not dense.upload.__code__
            if makes or (name in _WAITING_METHODS and self.on_device(owner)):
                self.waits[name] += 1


@contextlib.contextmanager
def _without_a_gpu(tally):
    from pyg_hetero_ext.kernels import triton_kernels
    from pyg_hetero_ext.kernels.triton_kernels.launch import Kernel

    def launch(kernel, programs, *_):
        if programs:
            name = kernel.jitted.fn.__name__
            tally.launches[name] = tally.launches.get(name, 0) + 1  # += would call Python.

    def sort_edges(*args, stubbed=triton_kernels.sort_edges, **kwargs):
        stubbed(*args, **kwargs)
        tally.paused = True
        fields = torch_kernels.sort_edges(*args, **kwargs)
        tally.paused = False
        return fields

    with (
        mock.patch.object(kernels, "_cpu_backend", functools.cache(lambda: triton_kernels)),
        mock.patch.object(Kernel, "__call__", launch),
        mock.patch.object(triton_kernels, "sort_edges", sort_edges),
        # Or the layers would take the counting for tracing, and go another way.
        mock.patch.object(torch._C, "_len_torch_dispatch_stack", int),
    ):
        yield


def _nodes(out):
    seen, pending = set(), [out.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return sum(node.name() != "torch::autograd::AccumulateGrad" for node in seen)


def count(forward, leaves, make_arguments=tuple, on_host=(), details=None):
    """The counts of ``forward(*make_arguments())`` and its backward pass, after two such steps.

    Args:
        leaves: returns the tensors whose gradients are set to ``None`` before each step.
        on_host: tensors that would stay on the CPU, so that reading them does not wait.
        details: a dict to fill with what was counted, by name.
    """
    tally = _Tally()

    def prepare():
        for leaf in leaves():
            leaf.grad = None
        arguments = make_arguments()
        tally.reset(on_host)
        return arguments

    with _without_a_gpu(tally):
        for _ in range(2):
            out = forward(*prepare())
            grad, nodes = torch.ones_like(out), _nodes(out)
            out.backward(grad)
        del out

        # The two kinds of counting would count each other, so each gets a step of its own.
        arguments = prepare()
        with tally:
            forward(*arguments).backward(grad)
        operators, waits = tally.operators, tally.waits
        del arguments
        arguments = prepare()
        gc.collect()  # A collection would run Python callbacks in the middle of the step.
        gc.disable()
        sys.setprofile(tally.profile)
        try:
            forward(*arguments).backward(grad)
        finally:
            sys.setprofile(None)
            gc.enable()
    launches, uploads = tally.launches.total(), tally.functions[dense.upload.__code__]
    waits += tally.waits
    if details is not None:
        details.update(
            operators=operators, launches=tally.launches, functions=tally.functions, waits=waits
        )
    calls = operators.total() + launches + 2 * uploads
    python = tally.functions.total() + launches
    return Counts(calls, python, nodes, waits.total(), uploads, launches)
