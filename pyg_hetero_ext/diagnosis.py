"""``python -m pyg_hetero_ext check``: whether the operators can be trusted on a device."""

import copy
import platform
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import Module, Parameter
from torch.utils._pytree import tree_leaves, tree_map_only

from pyg_hetero_ext import __version__, kernels, nn
from pyg_hetero_ext.ops import segment_matmul

TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 2e-2, torch.float16: 2e-2}
_PACKAGES = ("torch", "torch_geometric", "numba", "numpy", "triton")
_NODES, _EDGES, _WIDTH, _RELATIONS = 700, 24_000, 24, 5
_METADATA = (["a", "b"], [("a", "to", "b"), ("b", "to", "a"), ("a", "self", "a")])


class _Segments(Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = Parameter(torch.empty(3, _WIDTH, 40))

    def forward(self, x: Tensor) -> Tensor:
        return segment_matmul(x, torch.tensor([0, 9, 9, _NODES]), self.weight)


class _Weighted(nn.MessagePassing):
    def forward(self, x: Tensor, edge_index: Tensor, weight: Tensor) -> Tensor:
        return self.propagate(edge_index, x=x, weight=weight)

    def message(self, x_j: Tensor, weight: Tensor) -> Tensor:
        return (x_j.view(-1, 3, _WIDTH // 3) * weight.unsqueeze(2)).flatten(1)


def _coarse(*shape: int) -> Tensor:
    """Sums of their products are exact, so rounding moves nothing across a ReLU's kink."""
    return torch.randint(-1, 2, shape) / 2


def _cases() -> dict[str, tuple[Module, tuple[Any, ...]]]:
    """A layer and its arguments for each operator. The first node is a hub at both ends."""
    x, edges = _coarse(_NODES, _WIDTH), torch.randint(_NODES, (2, _EDGES))
    edges[0, :5000], edges[1, -5000:] = 0, 0
    types, weights = torch.randint(_RELATIONS, (_EDGES,)), _coarse(_EDGES) + 1
    typed, features = (edges, types), _coarse(_EDGES, 3)
    dicts = ({"a": x, "b": _coarse(_NODES, _WIDTH)}, dict(zip(_METADATA[1], edges.chunk(3, 1))))
    sizes = (_WIDTH, 32, _RELATIONS)
    return {
        "R-GCN": (nn.RGCNConv(*sizes), (x, *typed)),
        "R-GCN, blocks and edge weights": (
            nn.RGCNConv(*sizes, num_blocks=4, norm="sym"),
            (x, *typed, weights),
        ),
        "R-GCN without features": (nn.RGCNConv(_NODES, 16, _RELATIONS, 3), (None, *typed)),
        "R-GCN through propagate": (nn.RGCNConv(*sizes, aggr="max"), (x, *typed)),
        "segment_matmul": (_Segments(), (x,)),
        "HeteroLinear": (nn.HeteroLinear(*sizes), (x, types[:_NODES])),
        "fused message": (_Weighted("mean"), (x, edges, features)),
        "GAT": (nn.GATConv(_WIDTH, 8, 4), (x, edges)),
        "GATv2, edge features": (
            nn.GATv2Conv(_WIDTH, 8, 4, add_self_loops=False, edge_dim=3),
            (x, edges, features),
        ),
        "HAN": (nn.HANConv(_WIDTH, 32, _METADATA, 4, act="elu"), dicts),
        "HGT": (nn.HGTConv(_WIDTH, _WIDTH, _METADATA, 3), dicts),
    }


def _results(layer: Module, given: Any, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """The outputs as one vector, and then the gradients."""

    def place(tensor: Tensor) -> Tensor:
        is_float = tensor.is_floating_point()
        return (
            tensor.to(device, dtype, copy=True).requires_grad_() if is_float else tensor.to(device)
        )

    layer, given = copy.deepcopy(layer).to(device, dtype), tree_map_only(Tensor, place, given)
    out = torch.cat([part.flatten() for part in tree_leaves(layer(*given))])
    inputs = [t for t in tree_leaves(given) if t is not None and t.requires_grad]
    upstream = (torch.arange(out.numel()).cos() + 0.3).div(20).to(out)  # It uses every digit.
    grads = torch.autograd.grad(out, [*inputs, *layer.parameters()], upstream)
    return [t.detach().cpu().double() for t in (out, *grads)]


def _error(found: list[Tensor], exact: list[Tensor]) -> float:
    """The largest relative error. A gradient whose terms cancel is held against the others."""
    floor = max([grad.norm() for grad in exact[1:]]) / 20
    scales = [exact[0].norm(), *[grad.norm().maximum(floor) for grad in exact[1:]]]
    return float(torch.stack([(a - b).norm() / n for a, b, n in zip(found, exact, scales)]).max())


def _describe(device: torch.device) -> Iterator[tuple[str, str]]:
    installed = {d.name.lower().replace("-", "_"): d.version for d in metadata.distributions()}
    yield "pyg_hetero_ext", __version__
    yield "Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    yield from [(name, installed.get(name, "not installed")) for name in _PACKAGES]
    name = f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else ""
    kit, reason = kernels.choose(device)
    yield from [("device", f"{device}{name}"), ("back end", f"{kit.NAME}. {reason}")]


def check(device: torch.device, show: Callable[[str], Any] = print) -> bool:
    """Shows the versions and each operator's error against float64; returns whether all pass."""
    for name, value in _describe(device):
        show(f"{name:17}{value}")
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        cases = _cases()
        for layer, _ in cases.values():
            for parameter in layer.parameters():
                parameter.data = _coarse(*parameter.shape) / 2
    # Other back ends compute half precision in float32.
    dtypes = list(TOLERANCE) if kernels.backend(device).SUPPORTS_HALF else [torch.float32]
    show(f"\n{'error against float64':32}" + "".join(f"{str(d)[6:]:16}" for d in dtypes).rstrip())
    failures = []
    for name, (layer, given) in cases.items():
        with forward_ad.dual_level():  # There the operators run on their twins, without kernels.
            exact = _results(layer, given, torch.device("cpu"), torch.float64)
        cells = []
        for dtype in dtypes:
            try:
                error = _error(_results(layer, given, device, dtype), exact)
                cell, problem = f"{error:.0e}", f"off by {error:.1e}"
            except Exception as raised:  # The other rows still tell what does work.
                error, cell, problem = torch.inf, "raised", f"{type(raised).__name__}: {raised}"
            passes = error <= TOLERANCE[dtype]
            cells.append(f"{cell} {'ok' if passes else 'FAILED'}")
            failures += [] if passes else [f"{name} in {str(dtype)[6:]}: {problem}"]
        show(f"{name:32}" + "".join(f"{cell:16}" for cell in cells).rstrip())
    cure = f"{kernels.SETTING}=torch selects other kernels; run this check again with it."
    show("\n".join(["", *failures, cure if failures else "All operators pass."]))
    return not failures
