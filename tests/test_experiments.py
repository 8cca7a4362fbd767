import json
from urllib.error import URLError

import pytest
import torch
from torch_geometric import nn as pyg

from pyg_hetero_ext import nn
from pyg_hetero_ext.experiments import load_task, make_recipe, models, train
from pyg_hetero_ext.experiments.cli import main
from pyg_hetero_ext.experiments.recipes import with_zero_features
from tests.helpers import assert_close, with_grads


def run(capsys, *arguments):
    main([*arguments, "--json"])
    output = capsys.readouterr().out
    return output, json.loads(output.splitlines()[-1])


def test_the_demo_learns_and_says_that_it_is_synthetic(capsys):
    output, result = run(capsys, "--epochs", "20")
    assert "synthetic" in output and "macro-F1" in output and "back end" in output
    assert result["test_accuracy"] > 0.9


def test_synthetic_classes_are_learned_only_through_the_edges():
    task = load_task("synthetic")
    for store in task.data.edge_stores:
        store.edge_index = store.edge_index[:, :0]
    assert train(make_recipe("rgcn", task), epochs=20, progress=False).test_accuracy < 0.33


@pytest.mark.parametrize("model", ["han", "han-metapaths", "gat", "sage"])
def test_every_model_learns_and_plots(capsys, tmp_path, model):
    pytest.importorskip("sklearn")
    _, result = run(capsys, "train", "--model", model, "--epochs", "50", "--plot", str(tmp_path))
    assert result["test_accuracy"] > 0.6
    expected = {"curves.png", "embeddings.png", *["semantic_weights.png"] * ("han" in model)}
    assert {file.name for file in tmp_path.iterdir()} == expected


def test_type_names_stay_text_in_plots(tmp_path):
    plots = pytest.importorskip("pyg_hetero_ext.experiments.plots")
    name = r"_$\oops{$"
    figure = plots.plot_curves({name: {"loss": [1, 0]}})
    assert len(figure.axes[0].get_legend().texts) == 1
    for drawn in (figure, plots.plot_semantic_weights({(name, name, name): 1.0})):
        drawn.savefig(tmp_path / "plot.png")  # Read as mathematics, the name would raise.


def test_metrics_equal_scikit_learns():
    metrics = pytest.importorskip("sklearn.metrics")
    task = load_task("synthetic")
    result, authors = (
        train(make_recipe("rgcn", task), epochs=4, progress=False),
        task.data["author"],
    )
    pair = (authors.y[authors.test_mask], result.model(task.data).argmax(1)[authors.test_mask])
    assert result.test_accuracy == pytest.approx(metrics.accuracy_score(*pair))
    assert result.macro_f1 == pytest.approx(metrics.f1_score(*pair, average="macro"))
    assert result.val_accuracy == max(result.history["val_accuracy"])


def test_a_failed_download_says_which_files_go_where(monkeypatch, tmp_path):
    def offline(*_):
        raise URLError("no network")

    monkeypatch.setattr("torch_geometric.datasets.dblp.download_url", offline)
    with pytest.raises(SystemExit, match=rf"Put adjM\.npz, .* into {tmp_path}.raw"):
        main(["train", "--dataset", "dblp", "--root", str(tmp_path)])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--epochs 0", "epochs must be positive, got 0"),
        ("--device gpu", "--device gpu cannot be used"),
        ("--model han --norm sym", "only to the model 'rgcn'"),
        ("--root somewhere", "--root needs a --dataset"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(SystemExit, match=message):
        main(arguments.split())


@pytest.mark.parametrize("name", ["hpu", "xla", "ipu", "privateuseone", "meta", "cuda:99"])
def test_a_device_that_torch_lacks_is_named_in_one_line(name):
    with pytest.raises(SystemExit, match=f"^error: --device {name} cannot be used: .+$") as stop:
        main(["--device", name])
    assert "extra" not in str(stop.value)


@pytest.mark.parametrize(
    ("module", "extra"),
    [
        ("matplotlib", "plot"),
        ("sklearn", "plot"),
        ("rdflib", "rdf"),
        ("pandas", "rdf"),
        ("pyg_lib", None),
        ("matplotlib._path", None),  # Installed, but broken.
        (None, None),
    ],
)
def test_only_a_missing_extra_is_blamed_on_an_extra(monkeypatch, module, extra):
    def fail(*_):
        raise ModuleNotFoundError(f"No module named {module!r}", name=module)

    monkeypatch.setattr("pyg_hetero_ext.experiments.cli.load_task", fail)
    with pytest.raises(SystemExit) as stop:
        main(["--device", "cpu"])
    cure = f"; it comes with the package's '{extra}' extra" if extra else ""
    assert str(stop.value) == f"error: No module named {module!r}{cure}"


def test_rgcn_on_real_dblp(capsys, data_root):
    _, result = run(capsys, "--dataset", "dblp", "--root", data_root("DBLP"), "--epochs", "40")
    assert result["test_accuracy"] > 0.92


@pytest.mark.parametrize(
    ("dataset", "model"), [("dblp", "han"), ("imdb", "han"), ("dblp", "gat"), ("dblp", "sage")]
)
def test_equals_pyg_on_real_data(data_root, dataset, model):
    task = with_zero_features(load_task(dataset, data_root(dataset.upper())))
    data = task.data.apply(torch.Tensor.double, "x")

    def build(library):
        if model == "han":
            return models.HAN(task, library.HANConv(-1, 128, data.metadata(), 8)).double()
        homogeneous = (models.GAT if model == "gat" else models.SAGE)(task.num_classes)
        return models.Converted(task, homogeneous, library.to_hetero).double()

    def results(module):
        out = module(data)
        return with_grads(out, [p for _, p in sorted(module.named_parameters())])

    ours, theirs = build(nn), build(pyg)
    expected = results(theirs)
    ours.load_state_dict(theirs.state_dict(), strict=True)
    assert_close(results(ours), expected)
