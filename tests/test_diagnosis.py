import pytest
import torch

from pyg_hetero_ext import kernels
from pyg_hetero_ext.diagnosis import check
from pyg_hetero_ext.experiments.cli import main
from pyg_hetero_ext.ops.operator import Call, Operator


def test_the_command_reaches_every_operator_and_passes(device, capsys, monkeypatch):
    seen, forward = set(), Call.forward
    monkeypatch.setattr(
        Call, "forward", lambda call, *given: seen.add(type(call.operator)) or forward(call, *given)
    )
    with pytest.raises(SystemExit) as exit:
        main(["check", "--device", device.type])
    out = capsys.readouterr().out
    assert exit.value.code == 0, out
    assert seen == set(Operator.by_name.values())
    assert torch.__version__.partition("+")[0] in out
    assert kernels.choose(device).reason in out


def test_the_torch_kernels_pass(monkeypatch):
    monkeypatch.setattr(kernels, "backend", lambda _: kernels.torch_kernels)
    lines = []
    assert check(torch.device("cpu"), lines.append), lines


def test_a_wrong_kernel_and_a_broken_one_are_named(monkeypatch):
    kit, lines = kernels.backend(torch.device("cpu")), []
    scores = kit.additive_scores
    monkeypatch.setattr(kit, "additive_scores", lambda *given: scores(*given) * 1.001)
    monkeypatch.setattr(kit, "basis_products", None)
    assert not check(torch.device("cpu"), lines.append)
    assert [line[:32].strip() for line in lines if "FAILED" in line] == [
        "R-GCN without features",
        "GATv2, edge features",
    ]
    assert "TypeError" in lines[-1]
