"""The kinds of labels, unknown labels, and splits."""

import pytest
import torch
import torch.nn.functional as F

from pyg_hetero_ext.experiments import make_recipe, train
from pyg_hetero_ext.experiments.labels import read_labels
from tests.helpers import needs
from tests.shop import labels_of_kind, shop, shop_task
from tests.test_experiments import run

NAN, IDS = torch.nan, torch.arange(300)


def task_with(split=None, **attributes):
    task = shop_task(split=split)
    task.data["customer"].update(attributes)
    return task


@pytest.mark.parametrize(
    ("y", "kind", "width", "known"),
    [
        ([0, 3, -1], "single", 4, [1, 1, 0]),
        ([True, False], "single", 2, [1, 1]),
        ([[1.0], [NAN], [0.0], [-1.0]], "single", 2, [1, 0, 1, 0]),
        ([[0, 1, 0], [1, 0, 0], [-1, -1, -1]], "single", 3, [1, 1, 0]),
        ([[1, 1], [0, -1], [-1, -1]], "multi", 2, [1, 1, 0]),
        ([0.5, -2.5, -1.0, NAN], "real", 1, [1, 1, 0, 0]),
        ([120.0, 80.0, -1.0], "real", 1, [1, 1, 0]),
        ([-2.0, -1.0, 3.0, NAN], "real", 1, [1, 1, 1, 0]),
        ([[0.5, 2.0], [NAN, 1.0]], "real", 2, [1, 1]),
    ],
)
def test_labels_show_their_kind(y, kind, width, known):
    labels = read_labels("y", torch.tensor(y), None)
    assert (labels.kind, labels.width, labels.known.tolist()) == (kind, width, known)


@pytest.mark.parametrize(
    ("y", "kind", "message"),
    [
        ([-1, 1, 1], None, "only the label 1, as -1 and NaN mean unknown"),
        ([NAN, -1.0], None, "no label"),
        ([0, 1, -100], None, "runs from -100 to 1"),
        ([7, 2_000_000], None, "set --labels.* to 'real'"),
        ([0.5, 1.0], "single", "classes are numbered"),
        ([[1, 1], [0, 1]], "single", "not one-hot"),
        ([[2, 1], [0, 1]], "multi", "must hold 0 or 1"),
        ([0.5, torch.inf], None, "infinite"),
        ([[[0, 1]]], None, "must have shape"),
    ],
)
def test_bad_labels(y, kind, message):
    with pytest.raises(ValueError, match=message):
        read_labels("y", torch.tensor(y), kind)


@pytest.mark.parametrize("batch_size", [None, pytest.param(20, marks=needs("pyg_lib"))])
@pytest.mark.parametrize("kind", ["single", "multi", "real"])
def test_each_kind_is_learnt_and_scored_as_by_scikit_learn(kind, batch_size):
    metrics = pytest.importorskip("sklearn.metrics")
    y = labels_of_kind(kind)
    masks = {"train_mask": IDS < 150, "val_mask": IDS // 50 == 3, "test_mask": IDS >= 200}
    recipe = make_recipe("rgcn", task_with(y=y, **masks), num_layers=1)
    result = train(recipe, 0, 8 if batch_size else 30, "cpu", batch_size, predict=True)
    scored = (IDS >= 200) & (IDS % 5 != 0)
    pair = (y[scored].numpy(), result.predictions.labels[scored].numpy())
    if kind == "real":
        expected = {
            "rmse": metrics.mean_squared_error(*pair) ** 0.5,
            "mae": metrics.mean_absolute_error(*pair),
            "r2": metrics.r2_score(*pair),
        }
    else:
        expected = {
            "accuracy" if kind == "single" else "micro_f1": metrics.f1_score(
                *pair, average="micro"
            ),
            "macro_f1": metrics.f1_score(*pair, average="macro"),
        }
    assert result.metrics["test"] == pytest.approx(expected, rel=1e-5)
    assert list(expected.values())[-1] > 0.8
    ((name, chosen),) = result.metrics["val"].items()
    history = result.history[f"val_{name}"]
    assert chosen == history[result.best_epoch - 1] == (min if kind == "real" else max)(history)
    assert (result.test_accuracy is None) == (kind != "single")


@pytest.mark.parametrize("kind", ["multi", "real"])
def test_an_unknown_entry_of_a_row_adds_no_loss_gradient_or_score(kind):
    y, out = torch.tensor([[1, -1], [NAN, 1], [0, 0], [1, 1]]), torch.randn(4, 2).requires_grad_()
    labels, known = read_labels("y", y, kind), y >= 0
    labels.adapt(torch.nn.Identity(), torch.arange(4))
    if kind == "multi":
        expected = F.binary_cross_entropy_with_logits(out[known], y[known], reduction="sum") / 2
    else:  # Each column holds 1, 1 and 0, whose variance is 2/9.
        expected = F.mse_loss(out[known], y[known], reduction="sum") / (2 / 9) / 2
    loss = labels.loss(out, labels.y)
    torch.testing.assert_close(*[(v, *torch.autograd.grad(v, out)) for v in (loss, expected)])
    assert torch.equal(*[labels.tally(out.where(known, v), labels.y) for v in (9.0, -9.0)])


@pytest.mark.parametrize(
    ("kind", "score", "row", "header"),
    [
        ("multi", "micro_f1", "test micro-F1", "prediction_2,probability_0"),
        ("real", "rmse", "test RMSE", "node,split,prediction\n"),
    ],
)
def test_the_command_follows_the_kind(capsys, tmp_path, monkeypatch, kind, score, row, header):
    pytest.importorskip("sklearn")
    monkeypatch.chdir(tmp_path)
    data = shop(60)
    data["customer"].y = labels_of_kind(kind, 60)
    torch.save(data, "synthetic.pt")
    options = "--target customer --epochs 2 --runs 2 --plot . --predictions out.csv"
    output, result = run(capsys, "--data", "synthetic.pt", *options.split())
    assert row in output and "accuracy" not in output and "DBLP" not in output
    assert None not in (
        result[f"test_{score}"],
        result[f"test_{score}_std"],
        result[f"val_{score}"],
    )
    assert header in (tmp_path / "out.csv").read_text()
    assert {file.name for file in tmp_path.glob("*.png")} == {"curves.png", "embeddings.png"}


def sizes(nodes):
    return [len(nodes[part]) for part in ("train", "val", "test")]


def test_a_split_replaces_the_masks_covers_the_labelled_nodes_and_follows_the_seed():
    y = (IDS % 3).where(IDS >= 100, -1)
    task = task_with((24, 6, 70), y=y, train_mask=IDS < 5)
    nodes = task.nodes(seed=1)
    assert sizes(nodes) == [48, 12, 140]
    assert torch.cat(list(nodes.values())).sort().values.tolist() == list(range(100, 300))
    assert not torch.equal(nodes["train"], task.nodes(seed=2)["train"])
    torch.testing.assert_close(task_with((0.24, 0.06, 0.7), y=y).nodes(seed=1), nodes)
    torch.testing.assert_close(train(make_recipe("gat", task), seed=1, epochs=1).nodes, nodes)


@pytest.mark.parametrize(
    ("masks", "expected", "said"),
    [
        ({}, [180, 60, 60], "no train_mask or val_mask or test_mask, so seed 0 drew 180 train"),
        ({"train_mask": (IDS < 100).int()}, [100, 100, 100], "drew 100 val, 100 test"),
        ({"test_mask": IDS[:, None] < 100}, [150, 50, 100], "drew 150 train, 50 val"),
        ({"train_mask": IDS < 100, "test_mask": IDS >= 100}, [100, 0, 200], "drew 0 val"),
        ({"train_mask": IDS < 100, "val_mask": IDS >= 100}, [100, 200, 0], "no test score"),
    ],
)
def test_missing_masks_share_the_other_nodes(caplog, masks, expected, said):
    result = train(make_recipe("gat", task_with(**masks)), epochs=1, predict=True)
    assert sizes(result.nodes) == expected and said in caplog.text
    assert torch.cat(list(result.nodes.values())).sort().values.tolist() == IDS.tolist()
    for name, mask in masks.items():
        assert mask[result.nodes[name.removesuffix("_mask")]].all()
    assert (result.test_accuracy is None) == (expected[2] == 0)


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        ({"train_mask": IDS < 100, "test_mask": IDS > 89}, "test_mask share 10 nodes"),
        ({"train_mask": IDS[:40]}, "index_to_mask converts node ids"),
        ({"train_mask": IDS < 0}, "left for training"),
    ],
)
def test_bad_masks(masks, message):
    with pytest.raises(ValueError, match=message):
        train(make_recipe("gat", task_with(**masks)))
