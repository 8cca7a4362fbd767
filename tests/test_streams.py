"""Several CUDA streams, simulated: CPU tensors pass for CUDA's, and every read is checked."""

import pickle
from collections import Counter
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pyg_hetero_ext import kernels, nn
from pyg_hetero_ext.kernels import streams
from tests.helpers import METADATA, hetero_graph, leaves, loss_of, typed_edges
from tests.nn.test_to_hetero import Net
from tests.training.cases import CASES as TRAINED


class Stream:
    def __init__(self, gpu):
        self.gpu, self.awaited = gpu, Counter()

    def record_event(self):
        assert not self.gpu.is_capturing
        self.gpu.events += 1
        return self.awaited | Counter({self: self.gpu.clock})

    def wait_event(self, event):
        assert not self.gpu.is_capturing
        self.gpu.calls += 1
        self.awaited |= event


class Gpu(TorchDispatchMode):
    """Finds reads of another stream's memory that did not wait for it, or did not record it."""

    def __init__(self):
        super().__init__()
        self.clock = self.events = self.calls = 0  # The calls are waits and records of memory.
        self.is_capturing, self.stream = False, Stream(self)
        self.memory, self.recorded, self.faults = {}, set(), []

    def record(self, tensor, stream):
        self.calls += 1
        self.recorded.add((tensor.untyped_storage().data_ptr(), stream))

    def read(self, name, tensors):
        for tensor in filter(torch.is_tensor, tensors):
            address = tensor.untyped_storage().data_ptr()
            maker, time, _ = self.memory.get(address, (self.stream, 0, None))
            if maker is not self.stream and tensor.numel() and not self.is_capturing:
                if self.stream.awaited[maker] < time:
                    self.faults.append(f"{name} did not wait")
                if (address, self.stream) not in self.recorded:
                    self.faults.append(f"{name} did not record")

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result, given = operator(*args, **(kwargs or {})), tree_leaves((args, kwargs))
        self.clock += 1
        if not operator.is_view and "new_" not in operator.name():
            self.read(operator.name(), given)
        old = {t.untyped_storage().data_ptr() for t in filter(torch.is_tensor, given)}
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            storage = tensor.untyped_storage()  # It is kept, so that no address comes twice.
            if storage.data_ptr() not in old or "lift_fresh" in operator.name():
                self.memory[storage.data_ptr()] = (self.stream, self.clock, storage)
        return result


@pytest.fixture(params=["torch", "triton"])
def gpu(request, monkeypatch):
    gpu, kit = Gpu(), kernels.torch_kernels
    if request.param == "triton":
        pytest.importorskip("triton")
        from pyg_hetero_ext.kernels import triton_kernels as kit

        def launch(kernel, programs, tensors, *_):
            gpu.read(kernel.jitted.fn.__name__, tensors)

        monkeypatch.setattr(kit.launch.Kernel, "__call__", launch)
        monkeypatch.setattr(kit, "sort_edges", kernels.torch_kernels.sort_edges)
        kit.linear._recent_plan.cache_clear()
    for owner, name, value in (
        (kernels, "backend", lambda _: kit),
        (streams, "several", False),
        (streams, "_first", {}),
        (torch.Tensor, "is_cuda", True),
        (torch.Tensor, "record_stream", lambda tensor, stream: gpu.record(tensor, stream)),
        (torch.cuda, "current_stream", lambda _=None: gpu.stream),
        (torch.cuda, "is_current_stream_capturing", lambda: gpu.is_capturing),
        (torch._C, "_cuda_getCurrentRawStream", lambda _: id(gpu.stream)),
        (torch._C, "_len_torch_dispatch_stack", int),  # Or layers would think they are traced.
    ):
        monkeypatch.setattr(owner, name, value, raising=False)
    yield gpu
    if request.param == "triton":
        kit.linear._recent_plan.cache_clear()


def typed():
    return torch.randn(17, 6), *typed_edges()


CASES = {
    "rgcn": (lambda: nn.RGCNConv(6, 4, 5, num_bases=2), typed),
    "featureless": (lambda: nn.RGCNConv(17, 4, 5, num_bases=2), lambda: (None, *typed_edges())),
    "hetero_rgcn": (lambda: nn.HeteroRGCNConv(6, 4, METADATA, norm="sym"), hetero_graph),
    "han": (lambda: nn.HANConv(6, 6, METADATA, 3), hetero_graph),
    "hgt": (lambda: nn.HGTConv(6, 6, METADATA, 3), hetero_graph),
    "sage": (lambda: nn.to_hetero(Net("sage"), METADATA), hetero_graph),
    "gat": (lambda: nn.to_hetero(Net("gat"), METADATA), hetero_graph),
    **{
        name: (partial(TRAINED[name].build, nn), partial(TRAINED[name].graph, False))
        for name in ("bases_sage", "bases_gcn")
    },
}


def prepare(case):
    build, draw = CASES[case]
    model, inputs = build(), leaves(draw(), torch.float32)
    model(*leaves(draw(), torch.float32))  # Sizes lazy parameters, on another graph.
    return model, inputs[0], inputs[1:]


def finish(model, out):
    torch.autograd.grad(loss_of(out), list(model.parameters()), allow_unused=True)


@pytest.mark.parametrize("planned", [False, True], ids=["cached", "planned"])
@pytest.mark.parametrize("case", CASES)
def test_streams_wait_for_and_record_each_others_tables(gpu, case, planned):
    model, x, graph = prepare(case)
    first, second, third = gpu.stream, Stream(gpu), Stream(gpu)
    with gpu:
        graph = [model.plan(*graph)] if planned else graph
        outputs = {}
        for gpu.stream in (first, second):
            outputs[gpu.stream] = model(x, *graph)
        # The second stream builds the tables of the backward pass, after the first has come by.
        for gpu.stream in (second, first):
            finish(model, outputs[gpu.stream])
        for gpu.stream in (third, first):
            finish(model, model(x, *graph))
        calls = gpu.calls
        for gpu.stream in (first, third):
            finish(model, model(x, *graph))
    assert not gpu.faults
    assert gpu.calls == calls > 0  # From then on, the streams run side by side.


def test_the_simulation_finds_both_faults(gpu, monkeypatch):
    monkeypatch.setattr(streams, "use", lambda *_: None)
    model, x, graph = prepare("rgcn")
    with gpu:
        model(x, *graph)
        gpu.stream = Stream(gpu)
        model(x, *graph)
    assert {fault.split()[-1] for fault in gpu.faults} == {"wait", "record"}


def test_one_stream_makes_no_event_and_no_record(gpu):
    model, x, graph = prepare("han")
    finish(model, model(x, *graph))
    assert gpu.calls == gpu.events == 0 and not streams.several


def test_a_plan_from_another_stream_is_captured_without_a_wait_and_pickles(gpu):
    model, x, graph = prepare("rgcn")
    with gpu:
        gpu.stream = Stream(gpu)
        plan = model.plan(*graph)
        gpu.stream = Stream(gpu)
        finish(model, model(x, plan))
        calls, gpu.stream, gpu.is_capturing = gpu.calls, Stream(gpu), True
        finish(model, model(x, plan))
        assert gpu.calls == calls
        gpu.is_capturing = False
        finish(model, model(x, plan))
    assert not gpu.faults
    assert torch.equal(pickle.loads(pickle.dumps(plan)).edge_index, graph[0])
