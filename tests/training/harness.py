"""Trains a case through a loop, and records what a model and PyG's must agree on."""

import copy
from functools import cache

import torch
from torch.utils._pytree import tree_map_only
from torch_geometric import nn as pyg

from tests.helpers import assert_close, loss_of
from tests.training.cases import CASES

STEPS = 3


def assert_no_overlap(gradients):
    """No element of a gradient is also another element; slices of one buffer are fine."""
    owners = {}
    for name, grad in gradients.items():
        if grad is None:
            continue
        addresses = torch.tensor(grad.data_ptr())
        for size, stride in zip(grad.shape, grad.stride()):
            addresses = addresses[..., None] + torch.arange(size) * stride * grad.element_size()
        for address in addresses.flatten().tolist():
            assert address not in owners, f"{name} and {owners[address]} share gradient memory"
            owners[address] = name


def assert_same_gradients(actual, expected):
    missing = [
        {name for name, grad in found.items() if grad is None} for found in (actual, expected)
    ]
    assert missing[0] == missing[1], "the gradients that are None differ"
    assert_close(actual, expected)


def gradients_of(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def graph_for(case, seed=0, empty=False, device="cpu"):
    torch.manual_seed(seed)
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), CASES[case].graph(empty))


@cache
def first_weights(case):
    graph = graph_for(case)
    model = CASES[case].build(pyg).double().eval()
    with torch.no_grad():
        model(*graph)  # Sizes lazy parameters.
        for name, parameter in model.named_parameters():
            if "bias" in name:
                parameter.normal_(std=0.5)
    return model.state_dict()


class Run:
    """One library's model for a case, with its optimiser and a record of every step."""

    def __init__(self, case, library, optimizer, device="cpu"):
        self.case, self.make_optimizer, self.device = case, optimizer, device
        self.model = CASES[case].build(library).double()
        self.model.load_state_dict(first_weights(case), strict=True)
        self.model.to(device)
        self.optimizer = optimizer(self.model.parameters())
        self.graph = graph_for(case, device=device)
        self.gradients, self.weights = [], []

    def losses(self):
        """A loss for each node type, or for each third of the nodes if there are no types."""
        out = self.model(*self.graph)
        parts = out if isinstance(out, dict) else dict(zip(["a", "b", "sink"], out.chunk(3)))
        return {
            kind: (loss_of(part) + part.square().sum()) / len(part) for kind, part in parts.items()
        }

    def backward(self, *kinds, scale=lambda loss: loss):
        losses = self.losses()
        scale(sum(losses[kind] for kind in kinds or sorted(losses))).backward()
        assert_no_overlap(gradients_of(self.model))

    def step(self, update=None, set_to_none=True):
        gradients = gradients_of(self.model)
        assert_no_overlap(gradients)
        self.gradients.append(copy.deepcopy(gradients))
        (update or self.optimizer.step)()
        self.weights.append({name: p.detach().clone() for name, p in self.model.named_parameters()})
        self.optimizer.zero_grad(set_to_none)


def trained(case, library, loop, optimizer, device="cpu"):
    run = Run(case, library, optimizer, device)
    loop(run)
    return run


@cache
def reference(case, loop, optimizer):
    """PyG's run does not depend on the regime, so it is made once."""
    return trained(case, pyg, loop, optimizer)


def assert_same_training(ours, theirs):
    assert list(gradients_of(ours.model)) == list(gradients_of(theirs.model))
    assert len(ours.weights) == len(theirs.weights) == STEPS
    for step in range(STEPS):
        assert_same_gradients(ours.gradients[step], theirs.gradients[step])
        assert_close(ours.weights[step], theirs.weights[step])
    # A norm's statistics for a type with a NaN feature are NaN in PyG too.
    statistics = [
        {name: buffer.nan_to_num(7.0) for name, buffer in run.model.named_buffers()}
        for run in (ours, theirs)
    ]
    assert_close(*statistics)
