"""From equal weights, every loop takes each drop-in to the weights that PyG reaches."""

import copy
from functools import partial

import pytest
import torch
from torch import optim

from pyg_hetero_ext import kernels, nn
from tests.conftest import REGIMES
from tests.training.cases import CASES
from tests.training.harness import (
    STEPS,
    assert_same_training,
    graph_for,
    reference,
    trained,
)

# With the default eps, these would magnify the rounding noise in a gradient that is really zero.
adam = partial(optim.Adam, lr=0.02, eps=1e-3)
fused_adam = partial(adam, weight_decay=0.01, fused=True)
adamw = partial(optim.AdamW, lr=0.02, eps=1e-3, weight_decay=0.1)
rmsprop = partial(optim.RMSprop, lr=0.002, eps=1e-3, momentum=0.5)
sgd = partial(optim.SGD, lr=0.02, momentum=0.9, weight_decay=0.1)
# This one adds the momentum to the gradients in place.
nesterov = partial(optim.SGD, lr=0.02, momentum=0.9, nesterov=True, foreach=True)

TURNS = ["b", "sink", "a"]


def plain(run):
    for _ in range(STEPS):
        run.backward()
        run.step()


def clipping(run):
    for _ in range(STEPS):
        run.backward()
        assert torch.nn.utils.clip_grad_norm_(run.model.parameters(), 0.05) > 0.05
        run.step()


def accumulation(run):
    for kind in TURNS:
        run.backward(kind)
        run.backward("a", "b")
        run.step()


def zeroing_in_place(run):
    for kind in TURNS:
        run.backward(kind)
        run.step(set_to_none=False)


def loss_scaling(run):
    scaler = torch.amp.GradScaler(run.device, init_scale=4, growth_interval=1)
    for _ in range(STEPS):
        run.backward(scale=scaler.scale)
        scaler.unscale_(run.optimizer)
        run.step(partial(scaler.step, run.optimizer))
        scaler.update()


def alternating_types(run):
    for kind in TURNS:
        run.backward(kind)
        run.step()


def several_losses(run):
    for first, second in zip(TURNS, ["a", "b", "sink"]):
        losses = run.losses()
        losses[first].backward(retain_graph=True)
        losses[second].backward()
        run.step()


def frozen_parts(run):
    """Another part in each step, and in the last all but one parameter."""
    parameters = [parameter for _, parameter in sorted(run.model.named_parameters())]
    for trains in (lambda at: at % 2 == 0, lambda at: at % 3 > 0, lambda at: at == 0):
        for at, parameter in enumerate(parameters):
            parameter.requires_grad_(trains(at))
        run.backward()
        run.step()


def resuming_from_pyg(run):
    saved = reference(run.case, plain, run.make_optimizer)
    run.model.load_state_dict(saved.model.state_dict())
    run.optimizer.load_state_dict(copy.deepcopy(saved.optimizer.state_dict()))
    plain(run)


def clamping_hooks(run):
    """A hook must get the whole gradient at once, and no call where there is none."""
    for parameter in run.model.parameters():
        parameter.register_hook(lambda grad: grad.clamp(-0.05, 0.05))
    alternating_types(run)


def changing_graphs(run):
    for step in range(STEPS):
        run.graph = graph_for(run.case, step, empty=step == 1, device=run.device)
        run.backward()
        run.step()


def unseen_nan(run):
    run.graph[0]["sink"][:, 0] = torch.nan
    for _ in range(STEPS):
        run.backward("a", "b")
        run.step()
    assert all(parameter.isfinite().all() for parameter in run.model.parameters())


LOOPS = [
    (plain, nesterov),
    (clipping, sgd),
    (accumulation, adam),
    (zeroing_in_place, rmsprop),
    (loss_scaling, sgd),
    (alternating_types, adamw),
    (several_losses, sgd),
    (frozen_parts, adamw),
    (resuming_from_pyg, adam),
    (clamping_hooks, sgd),
    (changing_graphs, fused_adam),
    (unseen_nan, adam),
]


# These regimes only swap kernels, which the other loops would call in the same ways again.
OTHER_KERNELS = ("blas", "torch")
KERNEL_LOOPS = (accumulation, frozen_parts, changing_graphs, unseen_nan)
RUNS = {
    f"{case}-{loop.__name__}": (case, loop, optimizer)
    for case in CASES
    for loop, optimizer in LOOPS
    if (CASES[case].typed and CASES[case].keeps_types_apart) or loop is not unseen_nan
}


@pytest.mark.parametrize(
    ("regime", "case", "loop", "optimizer"),
    [
        pytest.param(regime, *run, id=f"{name}-{regime}_regime")
        for name, run in RUNS.items()
        for regime in REGIMES
        if regime not in OTHER_KERNELS or run[1] in KERNEL_LOOPS
    ],
    indirect=["regime"],
)
def test_training_reaches_pygs_weights(regime, case, loop, optimizer):
    assert_same_training(trained(case, nn, loop, optimizer), reference(case, loop, optimizer))


if torch.cuda.is_available():

    @pytest.mark.parametrize(("case", "loop", "optimizer"), RUNS.values(), ids=list(RUNS))
    @pytest.mark.parametrize("kit", ["triton", "torch"])
    def test_cuda_training_reaches_pygs_weights(monkeypatch, kit, case, loop, optimizer):
        if kit == "torch":
            monkeypatch.setattr(kernels, "backend", lambda _: kernels.torch_kernels)
        ours = trained(case, nn, loop, optimizer, "cuda")
        assert_same_training(ours, reference(case, loop, optimizer))
