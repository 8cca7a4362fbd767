"""DGL as a contender. It needs an older torch, so it runs in a Python of its own."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F

from benchmarks.measure import Trial, guarded, measure, seeded


def contend(python, task, reference, seconds):
    """``task`` names a builder below, and holds its arguments."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "task.pt")
        reference = {name: torch.from_numpy(array) for name, array in reference.items()}
        torch.save((task, reference, seconds, torch.get_num_threads()), file)
        subprocess.run([python, "-m", __name__, file], check=True, stdout=sys.stderr)
        return torch.load(file, weights_only=True), None


def _holder(shapes):
    """A module with our parameters' names, which decide the values that they are given."""
    model = torch.nn.Module()
    for name, shape in shapes.items():
        *path, leaf = name.split(".")
        owner = model
        for step in path:
            if not hasattr(owner, step):
                owner.add_module(step, torch.nn.Module())
            owner = getattr(owner, step)
        owner.register_parameter(leaf, torch.nn.Parameter(torch.zeros(shape)))
    return model


def rgcn(dgl, shapes, edge_index, edge_type, nodes, relations, widths, options, *_):
    model, graph = _holder(shapes), dgl.graph(tuple(edge_index), num_nodes=nodes)
    kinds = {"num_bases": "basis", "num_blocks": "bdd"}
    regulariser = [value for name, count in options.items() for value in (kinds[name], count)]
    conv = dgl.nn.RelGraphConv(*widths, relations, *regulariser)
    names = {
        "weight": "linear_r.W",
        "comp": "linear_r.coeff",
        "root": "loop_weight",
        "bias": "h_bias",
    }
    x = seeded("x", nodes, widths[0], like=model.bias).requires_grad_()

    def forward():
        weights = {
            names[name]: weight.view_as(conv.get_parameter(names[name]))
            for name, weight in model.named_parameters()
        }
        return torch.func.functional_call(conv, weights, (graph, x, edge_type), {"presorted": True})

    return Trial(model, forward, (x,))


def han(dgl, shapes, kind, x, edges, labels, dropout, *_):
    """The same HAN on one node type's meta-paths, from DGL's fused message functions."""
    model = _holder(shapes)
    graphs = {key: dgl.graph(tuple(index), num_nodes=len(x)) for key, index in edges.items()}
    conv, weight = model.conv, model.conv.get_parameter

    def attend(h, key, graph):
        ends = [(h * weight(f"{name}.{key}")).sum(2, True) for name in ("lin_src", "lin_dst")]
        alpha = dgl.ops.edge_softmax(graph, F.leaky_relu(dgl.ops.u_add_v(graph, *ends), 0.2))
        alpha = F.dropout(alpha, dropout, model.training)
        return dgl.ops.u_mul_e_sum(graph, h, alpha).flatten(1).relu()

    def forward():
        h = F.linear(x, weight(f"proj.{kind}.weight"), weight(f"proj.{kind}.bias"))
        h = h.view(-1, *next(conv.lin_src.parameters()).shape[1:])
        z = torch.stack([attend(h, *item) for item in graphs.items()])
        scores = F.linear(z, conv.k_lin.weight, conv.k_lin.bias).tanh().mean(1) @ conv.q.t()
        out = (scores.softmax(0).unsqueeze(2) * z).sum(0)
        return F.linear(out, model.head.weight, model.head.bias)

    return Trial(model, forward, labels=labels)


def main(file):
    import dgl

    (name, *arguments), reference, seconds, threads = torch.load(file, weights_only=True)
    torch.set_num_threads(threads)
    build = partial({"rgcn": rgcn, "han": han}[name], dgl, *arguments)
    reference = {name: tensor.numpy() for name, tensor in reference.items()}
    setting = (torch.device("cpu"), torch.float32, reference, seconds, False)
    figures, _ = guarded(measure, build, *setting)
    torch.save(figures | {"versions": f"DGL {dgl.__version__} on torch {torch.__version__}"}, file)


if __name__ == "__main__":
    main(sys.argv[1])
