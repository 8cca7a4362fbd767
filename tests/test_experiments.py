import json
import multiprocessing
import os
from urllib.error import URLError

import pytest
import torch
from torch_geometric import nn as pyg

from pyg_hetero_ext import nn
from pyg_hetero_ext.experiments import load_task, make_recipe, models, train
from pyg_hetero_ext.experiments.batches import MiniBatches
from pyg_hetero_ext.experiments.cli import main
from pyg_hetero_ext.experiments.recipes import MODELS, with_zero_features
from pyg_hetero_ext.transforms import AddLayerPlans
from tests.helpers import assert_close, needs, with_grads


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


@pytest.mark.parametrize("model", ["han", "han-metapaths", "gat", "sage", "hgt"])
def test_every_model_learns_and_plots(capsys, tmp_path, model):
    pytest.importorskip("sklearn")
    _, result = run(capsys, "train", "--model", model, "--epochs", "50", "--plot", str(tmp_path))
    assert result["test_accuracy"] > 0.6
    expected = {"curves.png", "embeddings.png", *["semantic_weights.png"] * ("han" in model)}
    assert {file.name for file in tmp_path.iterdir()} == expected


def first_batch(recipe, seeds, fanout, num_workers=0):
    cpu, fanouts = torch.device("cpu"), [fanout] * recipe.hops
    return next(MiniBatches(recipe.task, cpu, len(seeds), fanouts, num_workers)(seeds)).data


@needs("pyg_lib")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *[(name, {}) for name in ("rgcn", "gat", "sage", "hgt")],
        ("rgcn", {"norm": "sym"}),
        ("rgcn-diagonal", {"num_layers": 4}),
        *[(name, {"num_layers": n}) for name, n in (("rgcn", 2), ("sage", 3), ("hgt", 1))],
    ],
)
def test_a_workers_plans_give_the_seeds_rows_of_the_full_graph(name, options):
    recipe, seeds = make_recipe(name, load_task("synthetic"), **options), torch.tensor([9, 2, 700])
    model = recipe.build().eval()
    expected = with_grads(model(recipe.task.data)[seeds], list(model.parameters()))
    out = model(first_batch(recipe, seeds, -1, num_workers=1))
    assert_close(with_grads(out, list(model.parameters())), expected, torch.float32)


@needs("pyg_lib")
@pytest.mark.parametrize("name", MODELS)
def test_every_model_computes_only_the_seeds_of_a_mini_batch(name):
    recipe = make_recipe(name, load_task("synthetic"))
    assert recipe.build()(first_batch(recipe, torch.arange(5), 3)).shape == (5, 4)


@needs("pyg_lib")
def test_a_workers_batch_is_not_taken_for_an_earlier_one_at_its_address():
    """With one neighbour for each seed, many batches have one size, so shared memory is reused."""
    recipe, seeds = make_recipe("gat", load_task("synthetic")), torch.arange(1200)
    model, runs = recipe.build(), []
    model(recipe.task.data)
    for workers in (0, 1):
        torch.manual_seed(0)
        batches = MiniBatches(recipe.task, torch.device("cpu"), 24, [1], workers)
        with torch.no_grad():
            runs.append(torch.cat([model(batch.data) for batch in batches(seeds)]))
    assert torch.equal(*runs)


@needs("pyg_lib")
def test_plans_for_another_depth_are_refused():
    recipe = make_recipe("rgcn", load_task("synthetic"))
    with pytest.raises(ValueError, match="plans is for 3 layers, but the model has 2"):
        models.RGCN(recipe.task, num_layers=2)(first_batch(recipe, torch.arange(5), 3))


@needs("pyg_lib")
def test_each_pass_samples_other_neighbours():
    batches = MiniBatches(load_task("synthetic"), torch.device("cpu"), 64, [1], num_workers=1)
    first, second = (next(batches(torch.arange(64))).data["paper"].n_id for _ in range(2))
    assert first.tolist() != second.tolist()


@needs("pyg_lib")
@pytest.mark.skipif(multiprocessing.get_start_method() != "fork", reason="patches the workers")
def test_the_command_builds_plans_in_its_workers(capsys, monkeypatch, tmp_path):
    def noted(self, data, forward=AddLayerPlans.forward):
        (tmp_path / str(os.getpid())).touch()
        return forward(self, data)

    monkeypatch.setattr(AddLayerPlans, "forward", noted)
    _, result = run(capsys, "--batch-size", "64", "--num-workers", "2", "--epochs", "5")
    builders = {int(file.name) for file in tmp_path.iterdir()}
    assert len(builders) == 2 and os.getpid() not in builders
    assert result["test_accuracy"] > 0.85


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
        ("--batch-size 8 --num-workers -1", "num_workers must not be negative, got -1"),
        ("--num-workers 2", "num_workers=2 needs a batch_size"),
        ("--device gpu", "--device gpu cannot be used"),
        ("--model han --norm sym", "only to the model 'rgcn'"),
        ("--root somewhere", "--root needs a --dataset"),
        ("--model gat --num-layers 2", "'sage' or 'hgt', not to 'gat'"),
        ("--num-layers 0", "num_layers must be positive, got 0"),
        ("--split 80/20", "three proportions .* got 80.0/20.0"),
        ("--split 0/1/1", "the first above 0"),
        ("--split 1/nan/1", "three proportions"),
        ("--split 24:6:70", "three numbers such as 24/6/70"),
        ("--target author", "--target needs --data"),
        ("--data graph.pt --dataset dblp", "either --data or --dataset"),
        ("--metapath author paper author", "only to the model 'han-metapaths'"),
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
