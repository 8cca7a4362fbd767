import copy
import errno
import io
import os
import re
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch_geometric import nn as pyg
from torch_geometric.data import HeteroData

from pyg_hetero_ext import nn
from pyg_hetero_ext.experiments import (
    Recipe,
    Task,
    load_model,
    load_optimizer_state,
    load_task,
    make_recipe,
    models,
    predict,
    train,
)
from pyg_hetero_ext.experiments.cli import main
from pyg_hetero_ext.experiments.recipes import MODELS, with_zero_features
from pyg_hetero_ext.experiments.synthetic import synthetic_dblp
from tests.helpers import Stack, assert_close, needs
from tests.shop import BUYS, labels_of_kind, shop, shop_task

METADATA = (["a", "type"], [("a", "v1.0", "type")])


def semantic_model():
    model = nn.to_hetero(
        Stack(pyg.GCNConv(3, 4), torch.nn.Linear(4, 2, False)), METADATA, "semantic"
    )
    model({"a": torch.ones(1, 3), "type": torch.ones(1, 3)}, {})
    return model


def encoder():
    return nn.NodeEncoder(HeteroData(a={"x": torch.ones(2, 3)}, b={"num_nodes": 5}), 4)


ROOTS = "root.a 6 4, root.<type> 6 4, bias.a 4, bias.<type> 4"


@pytest.mark.parametrize(
    ("build", "layout"),
    [
        (lambda: nn.RGCNConv(6, 4, 3), "weight 3 6 4, root 6 4, bias 4"),
        (lambda: nn.RGCNConv(6, 4, 3, 2), "weight 2 6 4, comp 3 2, root 6 4, bias 4"),
        (lambda: nn.RGCNConv(6, 4, 3, num_blocks=2), "weight 3 2 3 2, root 6 4, bias 4"),
        (lambda: nn.HeteroRGCNConv(6, 4, METADATA), f"weight.a__v1#0__type 6 4, {ROOTS}"),
        (
            lambda: nn.HeteroRGCNConv(6, 4, METADATA, 2),
            f"basis 2 6 4, comp.a__v1#0__type 2, {ROOTS}",
        ),
        (
            lambda: nn.HeteroRGCNConv(6, 4, METADATA, None, 2),
            f"weight.a__v1#0__type 2 3 2, {ROOTS}",
        ),
        (
            lambda: nn.GATConv(6, 4, 2, edge_dim=3, residual=True),
            "att_src 1 2 4, att_dst 1 2 4, att_edge 1 2 4, bias 8, lin.weight 8 6, "
            "lin_edge.weight 8 3, res.weight 8 6",
        ),
        (
            lambda: nn.HANConv(6, 4, METADATA, 2, semantic_channels=5),
            "q 1 5, k_lin.weight 5 4, k_lin.bias 5, proj.a.weight 4 6, proj.a.bias 4, "
            "proj.<type>.weight 4 6, proj.<type>.bias 4, lin_src.a__v1#0__type 1 2 2, "
            "lin_dst.a__v1#0__type 1 2 2",
        ),
        (lambda: nn.SemanticAttention(4, 5), "weight 5 4, bias 5, q 1 5"),
        (encoder, "lins.a.weight 4 3, lins.a.bias 4, embeddings.b.weight 5 4"),
        (
            lambda: nn.HeteroConv({("a", "x.y", "a"): pyg.GCNConv(3, 4, bias=False)}),
            "convs.<a___x#y___a>.lin.weight 4 3",
        ),
        (
            semantic_model,
            "conv.a__v1#0__type.bias 4, conv.a__v1#0__type.lin.weight 4 3, conv.a.bias 4, "
            "conv.a.lin.weight 4 3, rest.0.a.weight 2 4, rest.0.<type>.weight 2 4, "
            "semantic_attention.conv.weight 4 4, semantic_attention.conv.bias 4, "
            "semantic_attention.conv.q 1 4",
        ),
        (
            lambda: nn.to_hetero(
                Stack(pyg.GCNConv(3, 4, bias=False)),
                (["a"], [("a", "x y", "a"), ("a", "x-y", "a")]),
            ),
            "conv.a__x_y__a<a,x%20y,a>.lin.weight 4 3, conv.a__x_y__a<a,x-y,a>.lin.weight 4 3",
        ),
    ],
)
def test_state_dict_layouts_are_pinned(build, layout):
    """Users' checkpoints hold these keys and shapes; a change needs a migration."""
    found = {" ".join([key, *map(str, value.shape)]) for key, value in build().state_dict().items()}
    assert found == set(layout.split(", "))


def recipe(model="han"):
    return make_recipe(model, Task("synthetic", synthetic_dblp(80, 120, 200, 2), "author"))


def assert_same_run(first, second):
    assert first.history["loss"] == second.history["loss"]
    assert (first.best_epoch, first.test_accuracy) == (second.best_epoch, second.test_accuracy)
    torch.testing.assert_close(first.model.state_dict(), second.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("batch_size", [None, pytest.param(8, marks=needs("pyg_lib"))])
def test_resuming_gives_the_same_bits(tmp_path, batch_size):
    options = {"batch_size": batch_size, "num_neighbors": 2, "progress": False}
    train(recipe(), epochs=3, checkpoint=tmp_path / "run.pt", **options)
    resumed = train(recipe(), epochs=6, checkpoint=tmp_path / "run.pt", **options)
    assert_same_run(resumed, train(recipe(), epochs=6, **options))
    assert [file.name for file in tmp_path.iterdir()] == ["run.pt"]


@needs("pyg_lib")
@pytest.mark.parametrize("model", ["rgcn", "han", "sage"])
def test_the_number_of_workers_changes_no_bit_even_on_resuming(tmp_path, model):
    options = {"batch_size": 8, "num_neighbors": 2, "progress": False}
    train(recipe(model), epochs=2, checkpoint=tmp_path / "run.pt", num_workers=2, **options)
    resumed = train(
        recipe(model), epochs=4, checkpoint=tmp_path / "run.pt", num_workers=1, **options
    )
    assert_same_run(resumed, train(recipe(model), epochs=4, **options))


def test_a_killed_run_resumes_to_the_same_result(tmp_path):
    path = tmp_path / "run.pt"
    script = (
        f"import torch; torch.set_num_threads({torch.get_num_threads()});"
        "from pyg_hetero_ext.experiments.cli import main; main()"
    )
    command = [sys.executable, "-c", script, "--device", "cpu", "--checkpoint", str(path)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while not path.exists() and process.poll() is None:
            time.sleep(0.01)
        time.sleep(0.05)
        process.kill()
    epochs = len(torch.load(path, weights_only=True)["state"]["history"]["loss"]) + 3
    default = make_recipe("rgcn", load_task("synthetic"))
    assert_same_run(train(default, epochs=epochs, checkpoint=path), train(default, epochs=epochs))


@pytest.mark.parametrize("damage", ["cut", "flipped", "text", "other run"])
def test_a_bad_file_is_named_and_left_alone(tmp_path, damage):
    path = tmp_path / "run.pt"
    train(recipe("gat" if damage == "other run" else "han"), epochs=1, checkpoint=path)
    good = path.read_bytes()
    middle = len(good) // 2
    bad = {
        "cut": good[:middle],
        "flipped": good[:middle] + b"\xff" * 200 + good[middle + 200 :],
        "text": b"notes",
    }
    path.write_bytes(bad.get(damage, good))
    with pytest.raises(ValueError, match=r"run\.pt (is damaged|belongs to another run)"):
        train(recipe(), epochs=2, checkpoint=path)
    assert path.read_bytes() == bad.get(damage, good)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.data["customer"].x[7].add_(0.001), "other nodes, features or edges"),
        (lambda t: t.data[BUYS].edge_index[1, :6].zero_(), "other nodes, features or edges"),
        (lambda t: t.data["customer"].y[:1].fill_(1), "other labels or masks"),
        (lambda t: t.data["customer"].update({"test_mask": torch.arange(300) < 9}), "or masks"),
        (lambda t: setattr(t, "target", "product"), "target='customer'"),
        (lambda t: setattr(t, "split", (24, 6, 70)), "split=None"),
        (lambda t: setattr(t, "label_kind", "real"), "label_kind='single'"),
    ],
)
def test_another_graph_or_target_does_not_resume(tmp_path, change, message):
    task, path = shop_task(), tmp_path / "run.pt"
    task.data["product"].y = torch.arange(30) % 3
    train(make_recipe("gat", task), epochs=1, checkpoint=path)
    before = path.read_bytes()
    change(task)
    with pytest.raises(ValueError, match=f"belongs to another run, with .*{message}"):
        train(make_recipe("gat", task), epochs=2, checkpoint=path)
    assert path.read_bytes() == before


def test_a_renamed_graph_with_a_drawn_split_and_real_labels_resumes(tmp_path):
    task, path = shop_task(split=(24, 6, 70)), tmp_path / "run.pt"
    task.data["customer"].y = labels_of_kind("real")
    train(make_recipe("sage", task), 3, 2, checkpoint=path)
    renamed = make_recipe("sage", replace(task, name="other"))
    assert_same_run(train(renamed, 3, 4, checkpoint=path), train(renamed, 3, 4))


def test_a_file_without_the_later_settings_resumes_only_its_own_run(tmp_path):
    path = tmp_path / "run.pt"
    train(recipe(), epochs=2, checkpoint=path)
    saved = torch.load(path, weights_only=True)
    first_keys = ("dataset", "model", "options", "seed", "sampling")
    torch.save({**saved, "settings": {key: saved["settings"][key] for key in first_keys}}, path)
    assert saved["state"]["model"].keys() == {
        *(f"conv.{key}" for key in recipe().build().conv.state_dict()),
        *("head.weight", "head.bias"),
    }
    with pytest.raises(ValueError, match="another run, with split=None"):
        train(make_recipe("han", replace(recipe().task, split=(24, 6, 70))), checkpoint=path)
    with pytest.raises(ValueError, match="weights do not fit"):
        train(make_recipe("han", replace(shop_task(), name="synthetic")), checkpoint=path)
    assert_same_run(train(recipe(), epochs=3, checkpoint=path), train(recipe(), epochs=3))


def test_a_run_on_zeros_and_one_way_edges_resumes_once_the_task_asks_for_them(tmp_path):
    """Before embeddings and reverse edges were added, a user's own task trained like this."""
    task, path = shop_task(), tmp_path / "run.pt"
    task.data["maker"].num_nodes = 30
    task.data["maker", "makes", "product"].edge_index = torch.arange(30).repeat(2, 1)
    zeros = with_zero_features(task)

    def build():
        return models.Converted(zeros, models.SAGE(3), nn.to_hetero, targets="customer")

    old = Recipe("sage", zeros, build, 0.001, 0.001, 4, hops=2)
    train(old, epochs=2, checkpoint=path)
    saved = torch.load(path, weights_only=True)
    torch.save({**saved, "settings": {"dataset": "shop", "model": "sage", "options": {}}}, path)
    with pytest.raises(ValueError, match="weights do not fit"):
        load_model(path, task)
    asked = make_recipe("sage", replace(zeros, add_reverse_edges=False))
    assert_same_run(train(asked, epochs=4, checkpoint=path), train(old))


@pytest.mark.parametrize("fault", ["loss", "last step"])
def test_a_run_that_turns_nan_keeps_its_last_good_checkpoint(tmp_path, fault):
    good, path, steps = make_recipe("gat", shop_task(split=(8, 0, 2))), tmp_path / "run.pt", []

    def spoil(model, _, out):
        steps.append(model.training)
        if sum(steps) == 3 and fault == "loss":
            return out * torch.nan
        if sum(steps) == 3:
            out.register_hook(lambda grad: grad * torch.nan)

    def build():
        model = good.build()
        model.register_forward_hook(spoil)
        return model

    with pytest.raises(FloatingPointError, match=r"in epoch 3\. .*run\.pt still holds epoch 2"):
        train(replace(good, build=build), epochs=5, checkpoint=path)
    assert_same_run(train(good, epochs=4, checkpoint=path), train(good, epochs=4))


@pytest.mark.parametrize(
    ("name", "options", "kind"),
    [
        *[(name, {}, "single") for name in MODELS],
        ("rgcn", {"norm": "sym", "num_layers": 2}, "multi"),
        ("sage", {"num_layers": 1}, "real"),
    ],
)
def test_a_loaded_model_predicts_as_the_trained_one(tmp_path, name, options, kind):
    task, path = shop_task(), tmp_path / "run.pt"
    task.data["customer"].y = labels_of_kind(kind)
    result = train(make_recipe(name, task, **options), 1, 3, checkpoint=path, predict=True)
    model, loaded = load_model(path, Task("shop", task.data, "customer"))
    assert not model.training
    torch.testing.assert_close(predict(model, loaded), result.predictions, rtol=0, atol=0)


def test_a_model_is_loaded_for_another_graph_only_on_request(tmp_path):
    path, grown = tmp_path / "run.pt", shop(customers=330)
    train(make_recipe("sage", shop_task()), checkpoint=path)
    with pytest.raises(ValueError, match="other nodes, features or edges"):
        load_model(path, shop_task(grown))
    found = predict(*load_model(path, shop_task(grown), same_graph=False)).labels
    assert (found == grown["customer"].y)[300:].float().mean() > 0.8
    with pytest.raises(ValueError, match="weights do not fit"):
        load_model(path, shop_task(shop(products=33)), same_graph=False)
    with pytest.raises(FileNotFoundError, match="There is no checkpoint"):
        load_model(tmp_path / "absent.pt", shop_task())


def no_space(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


class SmallDisk(io.FileIO):
    def write(self, data):
        room = 5000 - self.tell()
        return super().write(data[:room]) if room > 0 else no_space()


@pytest.mark.parametrize("earlier", [False, True], ids=["first", "later"])
@pytest.mark.parametrize("failing", ["write", "fsync"])
def test_a_full_disk_is_named_and_costs_no_checkpoint(monkeypatch, tmp_path, failing, earlier):
    path, real_open = tmp_path / "run.pt", Path.open
    options = ["--device", "cpu", "--checkpoint", str(path), "--epochs"]
    if earlier:
        main([*options, "1"])
    before = {file.name: file.read_bytes() for file in tmp_path.iterdir()}

    def open_on_small_disk(file, mode="r", *args, **kwargs):
        if file.parent == tmp_path and mode == "wb":
            return io.BufferedWriter(SmallDisk(file, "w"))
        return real_open(file, mode, *args, **kwargs)

    if failing == "write":
        monkeypatch.setattr(Path, "open", open_on_small_disk)
    else:
        monkeypatch.setattr(os, "fsync", no_space)
    with pytest.raises(SystemExit, match=r"write the checkpoint .*run\.pt \(No space left") as stop:
        main([*options, "2"])
    assert ("the previous one is intact" in str(stop.value)) == earlier
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_an_interrupted_write_leaves_no_file(monkeypatch, tmp_path):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(recipe(), epochs=1, checkpoint=tmp_path / "run.pt", progress=False)
    assert not list(tmp_path.iterdir())


class Backwards(torch.nn.Module):
    """Calls its layers in reverse. Their shapes are equal, so swapped moments raise nothing."""

    def __init__(self):
        super().__init__()
        self.unread = torch.nn.Parameter(torch.ones(2))
        self.register_buffer("unread_buffer", torch.ones(2))
        self.second, self.first = pyg.SAGEConv(2, 2), pyg.SAGEConv(2, 2)

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index).tanh(), edge_index)


def backwards_recipe():
    """Its data come from formulas, as random streams may change with torch."""
    nodes = torch.arange(12)
    data = HeteroData()
    data["a"].x = torch.arange(24).double().square().sin().view(12, 2)
    data["a"].y, data["a"].train_mask = nodes % 2, nodes < 8
    data["a"].val_mask, data["a"].test_mask = nodes < 0, nodes >= 8
    data["a", "to", "a"].edge_index = torch.stack([nodes, nodes * 5 % 11])
    task = Task("formulas", data, "a")

    def build():
        return models.Converted(task, Backwards(), nn.to_hetero).double()

    return Recipe("backwards", task, build, 0.05, 0.001, 6, hops=2)


# Release 0.2.0 wrote the file after three epochs of this recipe, and went on to these losses.
FORMAT_1 = Path(__file__).with_name("format_1.pt")
LATER_LOSSES = [0.7374495734866909, 0.7202972616380248, 0.7083724419988066]


def assert_continues_as_its_release_did(losses):
    assert_close(*(torch.tensor(run, dtype=torch.float64) for run in (losses, LATER_LOSSES)))


def test_a_file_of_format_1_resumes_to_the_same_result(tmp_path):
    path = shutil.copy(FORMAT_1, tmp_path)
    assert torch.load(path, weights_only=True)["format"] == 1
    train(backwards_recipe(), epochs=4, checkpoint=path, progress=False)
    assert torch.load(path, weights_only=True)["format"] == 2
    resumed = train(backwards_recipe(), checkpoint=path, progress=False)
    assert_continues_as_its_release_did(resumed.history["loss"][3:])


def test_a_model_is_loaded_from_format_1():
    model, _ = load_model(FORMAT_1, backwards_recipe())
    best = torch.load(FORMAT_1, weights_only=True)["state"]["best"]
    read = {key: value for key, value in best.items() if "unread" not in key}
    torch.testing.assert_close(model.state_dict(), read, rtol=0, atol=0)


def test_resuming_survives_a_change_in_the_order_of_parameters(tmp_path):
    def reordered():
        model = backwards_recipe().build()
        model.model._modules = dict(reversed(model.model._modules.items()))
        return model

    changed = backwards_recipe()
    changed.build = reordered
    train(changed, epochs=3, checkpoint=tmp_path / "run.pt", progress=False)
    resumed = train(backwards_recipe(), checkpoint=tmp_path / "run.pt", progress=False)
    assert_same_run(resumed, train(backwards_recipe(), progress=False))


def test_a_later_format_is_refused(tmp_path):
    torch.save({**torch.load(FORMAT_1, weights_only=True), "format": 3}, tmp_path / "run.pt")
    with pytest.raises(ValueError, match=r"run\.pt has format 3"):
        train(backwards_recipe(), checkpoint=tmp_path / "run.pt")


def test_the_changelogs_upgrade_step_continues_a_saved_optimiser():
    changelog = Path(__file__).parents[2].joinpath("CHANGELOG.md").read_text()
    step = re.search(r"saved optimisers.*?```python\n(.*?)```", changelog, re.S)[1]
    model, data = backwards_recipe().build(), backwards_recipe().task.data
    saved = torch.load(FORMAT_1, weights_only=True)["state"]
    names = {"torch": torch, "model": model, "saved": saved}
    exec(step, names)
    losses = []
    for _ in LATER_LOSSES:
        model.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(data)[:8], data["a"].y[:8])
        loss.backward()
        names["optimizer"].step()
        losses.append(loss.item())
    assert_continues_as_its_release_did(losses)


def grouped_adam(model):
    """Names, two groups and a frozen parameter that belongs to neither."""
    trained = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    groups = [[(name, p) for name, p in trained if p.dim() == dim] for dim in (1, 2)]
    return torch.optim.Adam([{"params": groups[0]}, {"params": groups[1], "weight_decay": 0.1}])


def test_moments_follow_their_parameters_through_groups_ties_and_buffers():
    old = torch.nn.ModuleDict({name: torch.nn.Linear(2, 2) for name in "abc"})
    old["norm"] = torch.nn.BatchNorm1d(2)
    old["c"].weight = old["a"].weight
    old["b"].bias.requires_grad_(False)
    new = torch.nn.ModuleDict(reversed(copy.deepcopy(old).items()))
    saved, optimizer = grouped_adam(old), grouped_adam(new)
    for parameter in old.parameters():
        parameter.grad = torch.randn_like(parameter)
    saved.step()
    load_optimizer_state(optimizer, saved.state_dict(), new, old.state_dict())
    assert len(optimizer.state) == len(saved.state) == 6
    for name, parameter in new.named_parameters():
        assert_close(optimizer.state[parameter], saved.state[old.get_parameter(name)])
    assert optimizer.param_groups[0]["param_names"] == [
        "norm.weight",
        "norm.bias",
        "c.bias",
        "a.bias",
    ]


def test_the_state_of_another_optimiser_is_refused():
    model = torch.nn.Linear(2, 2)
    optimizer, names = torch.optim.Adam(model.parameters()), model.state_dict()
    with pytest.raises(ValueError, match="state has 2 parameter groups, but optimizer has 1"):
        load_optimizer_state(optimizer, grouped_adam(model).state_dict(), model, names)
    with pytest.raises(ValueError, match="1 parameters in state and 2 in optimizer"):
        load_optimizer_state(optimizer, torch.optim.Adam([model.bias]).state_dict(), model, names)
    with pytest.raises(ValueError, match="of which names lists 1"):
        load_optimizer_state(optimizer, optimizer.state_dict(), model, ["weight", "other"])
