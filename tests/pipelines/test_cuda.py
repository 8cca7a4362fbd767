"""What only a GPU can show."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

from pyg_hetero_ext import nn
from pyg_hetero_ext.kernels import backend
from pyg_hetero_ext.ops import segment_matmul
from tests.helpers import (
    METADATA,
    assert_close,
    error,
    hetero_graph,
    leaves,
    loss_of,
    typed_edges,
    with_grads,
)
from tests.nn.test_to_hetero import Net

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def typed(scale=1):
    nodes = 3000 * scale
    return torch.randn(nodes, 6), *typed_edges(nodes, nodes // 100, 30 * nodes)


def hetero(scale=1):
    return hetero_graph(6, sizes={"a": 3000 * scale, "b": 400, "c": 5}, count=30_000 * scale)


CASES = {
    "rgcn": (lambda: nn.RGCNConv(6, 4, 5, num_bases=2), typed),
    "featureless": (lambda: nn.RGCNConv(3000, 4, 5, num_bases=2), lambda: (None, *typed()[1:])),
    "hetero_rgcn": (lambda: nn.HeteroRGCNConv(6, 4, METADATA, norm="sym"), hetero),
    "han": (lambda: nn.HANConv(6, 15, METADATA, 3, dropout=0.6), hetero),
    "sage": (lambda: nn.to_hetero(Net("sage"), METADATA), hetero),
    "hgt": (lambda: nn.HGTConv(6, 6, METADATA, 2), hetero),
    "gat": (lambda: nn.to_hetero(Net("gat"), METADATA), hetero),
}


@pytest.fixture(params=CASES)
def case(request):
    build, draw = CASES[request.param]
    model, inputs = build().cuda(), leaves(draw(), torch.float32, "cuda")
    with torch.no_grad():
        model(*inputs)
    return model, inputs


def seeded_step(model, inputs):
    torch.manual_seed(1)
    return with_grads(model(*inputs), [inputs, list(model.parameters())])


def assert_same_bits(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_cuda_runs_triton():
    assert backend(torch.device("cuda")).NAME == "triton"


def test_cuda_repeats_its_bits_also_on_another_stream(case):
    first = seeded_step(*case)
    for _ in range(3):
        assert_same_bits(seeded_step(*case), first)
    del first[0]
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        other = seeded_step(case[0], leaves(case[1], torch.float32, "cuda"))[1:]
    stream.synchronize()
    assert_same_bits(other, first)


@pytest.mark.parametrize("planned", [False, True], ids=["cached", "planned"])
def test_cuda_streams_share_a_graphs_tables(case, planned):
    model, inputs = case
    model.eval()
    expected = seeded_step(model, inputs)
    x, *graph = leaves(inputs, torch.float32, "cuda")
    graph = tree_map_only(torch.Tensor, torch.clone, graph)  # Nothing is built for these yet.
    graph = [model.plan(*graph)] if planned else graph
    first, second = torch.cuda.Stream(), torch.cuda.Stream()
    torch.cuda.synchronize()
    found = []
    for stream, cycles in ((first, 10**9), (second, 0), (second, 10**9)):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(cycles)  # The other stream gets ahead.
            out, *grads = seeded_step(model, (x, *graph))
            found.append([tree_map_only(torch.Tensor, torch.Tensor.detach, out), *grads])
            del out
    # The first stream would get the tables' memory again, while the second has yet to read it.
    kept = graph if not planned else None  # The caller's own tensors are the caller's to keep.
    del graph
    with torch.cuda.stream(first):
        filling = [torch.zeros(2**n, device="cuda") for n in range(7, 22) for _ in range(8)]
    torch.cuda.synchronize()
    del kept, filling
    for result in found:
        assert_same_bits(result, expected)


def test_cuda_graph_captures_a_training_step(case):
    model, (x, *graph) = case
    model.eval()
    plan, parameters = model.plan(*graph), list(model.parameters())
    optimizer = torch.optim.Adam(parameters, 0.001, capturable=True)

    def step():
        loss = loss_of(model(x, plan))
        loss.backward(inputs=parameters)
        optimizer.step()
        return loss.detach()

    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
        optimizer.zero_grad()
        captured = torch.cuda.CUDAGraph()
        with torch.cuda.graph(captured, stream=stream):
            loss = step()
        losses = []
        for _ in range(3):
            with torch.no_grad():
                expected = loss_of(model(x, *graph))
            captured.replay()
            assert_same_bits(loss, expected)
            losses.append(loss.item())
    assert len(set(losses)) == 3


def test_cuda_reduce_overhead_gives_the_eager_step(case):
    model, (x, *graph) = case
    inputs = (x, model.eval().plan(*graph))
    compiled = torch.compile(model, mode="reduce-overhead")
    for _ in range(4):  # It warms up, records, and then replays with other weights.
        torch.compiler.cudagraph_mark_step_begin()
        assert_close(seeded_step(compiled, inputs), seeded_step(model, inputs), torch.float32)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.mul_(0.9)


def test_cuda_obeys_the_matmul_precision():
    x, weight, ptr = (
        torch.randn(999, 64, device="cuda"),
        torch.randn(1, 64, 64, device="cuda"),
        torch.tensor([0, 999]),
    )
    exact = x.double() @ weight[0].double()
    try:
        torch.set_float32_matmul_precision("high")
        assert 1e-5 < error(segment_matmul(x, ptr, weight), exact) < 2e-3
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_close(segment_matmul(x, ptr, weight), exact, torch.float32)


def test_cuda_does_not_recompile_for_another_size():
    from pyg_hetero_ext.kernels.triton_kernels import attention, matmul, sparse

    def binaries():
        kernels = (
            matmul.multiply,
            matmul.outer,
            sparse.sum_rows,
            attention._forward,
            attention._backward,
        )
        return {binary.hash for kernel in kernels for binary in kernel.compiled.values()}

    seen = []
    for scale in (1, 7):
        for name in ("rgcn", "han"):
            seeded_step(
                CASES[name][0]().cuda(), leaves(CASES[name][1](scale), torch.float32, "cuda")
            )
        seen.append(binaries())
    assert seen[0] == seen[1]


def test_cuda_tensors_of_more_than_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 40e9:
        pytest.skip("needs 40 GB of free GPU memory")
    rows, tail = 2**24 + 1000, 500
    x = torch.randn(rows, 128, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    conv = nn.RGCNConv(128, 128, 2, root_weight=False, bias=False).to("cuda", torch.bfloat16)
    node = torch.arange(rows, device="cuda")
    calls = (
        lambda: segment_matmul(x, torch.tensor([0, rows - tail, rows]), conv.weight),
        lambda: conv(x, torch.stack([node, node]), (node >= rows - tail).long()),
    )
    end, weight = x.detach()[-tail:].double(), conv.weight.detach()[1].double()
    for call in calls:
        out = call()
        grad_x, grad_weight = torch.autograd.grad(out, [x, conv.weight], x.detach())
        found = [out[-tail:], grad_x[-tail:], grad_weight[1]]
        assert_close(found, [end @ weight, end @ weight.t(), end.t() @ end], torch.bfloat16)
        del out, grad_x, found
    torch.cuda.empty_cache()
