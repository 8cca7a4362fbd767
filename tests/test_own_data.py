"""A user's own graph: its file, its variants, its faults and its predictions."""

import copy
import csv
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from torch_geometric import EdgeIndex
from torch_geometric.data import Data, HeteroData

from pyg_hetero_ext.experiments import Task, embed, load_graph, make_recipe, predict, train
from pyg_hetero_ext.experiments.recipes import MODELS
from tests.helpers import assert_close, needs
from tests.shop import BOUGHT, BUYS, shop, shop_task
from tests.test_experiments import run

BATCH_SIZES = [None, pytest.param(64, marks=needs("pyg_lib"))]


def changed(kind, **attributes):
    """The shop, with functions applied to some attributes; ``None`` deletes one."""
    data = shop()
    for key, change in attributes.items():
        data[kind][key] = change and change(data[kind].get(key))
    return data


def without(*kinds):
    data = shop()
    for kind in kinds:
        del data[kind]
    return data


def with_extras():
    data = changed(
        "customer",
        name=lambda _: [f"c{at}" for at in range(300)],
        code=lambda _: np.arange(300).astype(str),
        city=lambda _: np.array(["Oslo", None] * 150),
        age=lambda _: np.arange(300.0),
        n_id=lambda _: torch.arange(300) + 7000,
    )
    data.origin, data.year = Path("shop.csv"), np.int64(2020)
    data["prodcut"]  # A misspelt look-up leaves an empty type behind.
    return data


VARIANTS = {
    "dict": lambda: shop().to_dict(),
    "int32 edges": lambda: changed(BUYS, edge_index=torch.Tensor.int),
    "EdgeIndex": lambda: changed(BUYS, edge_index=EdgeIndex),
    "transposed edges": lambda: changed(BUYS, edge_index=lambda e: e.t().contiguous().t()),
    "int32 labels": lambda: changed("customer", y=torch.Tensor.int),
    "column of labels": lambda: changed("customer", y=lambda y: y[:, None].double()),
    "one-hot labels": lambda: changed("customer", y=torch.nn.functional.one_hot),
    "float64": lambda: changed("customer", x=lambda x: x.double().requires_grad_()),
    "integers": lambda: changed("customer", x=torch.Tensor.long),
    "coo": lambda: changed("customer", x=torch.Tensor.to_sparse),
    "csr": lambda: changed("customer", x=torch.Tensor.to_sparse_csr),
    "no reverse edges": lambda: without(BOUGHT),
    "no node count": lambda: without("product"),
    "extras": with_extras,
}


def losses(data, batch_size=None):
    recipe = make_recipe("sage", shop_task(data))
    return train(recipe, epochs=2, batch_size=batch_size, progress=False).history["loss"]


@pytest.mark.parametrize("batch_size", BATCH_SIZES)
def test_variants_of_a_file_give_the_same_bits(tmp_path, batch_size):
    expected = losses(shop(), batch_size)
    for name, make in VARIANTS.items():
        torch.save(make(), tmp_path / "shop.pt")
        assert losses(load_graph(tmp_path / "shop.pt"), batch_size) == expected, name


def test_numpy_arrays_are_read_in_python():
    assert losses(changed("customer", x=np.asarray, y=np.asarray)) == losses(shop())


def test_a_file_from_a_gpu_is_read_onto_the_cpu(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:7")
        torch.save(shop(), tmp_path / "shop.pt")
    assert b"cuda:7" in (tmp_path / "shop.pt").read_bytes()
    assert losses(load_graph(tmp_path / "shop.pt")) == losses(shop())


class Calls:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


def test_reading_a_file_runs_none_of_its_code(tmp_path):
    data, mark, path = shop(), tmp_path / "mark", tmp_path / "shop.pt"
    data.extra = Calls(os.makedirs, (str(mark),))
    torch.save(data, path)
    with pytest.raises(ValueError, match=r"it holds os\.makedirs\. Keep only tensors"):
        load_graph(path)
    data.extra = Calls(np.savetxt, (str(mark), [1]))
    torch.save(data, path)
    assert load_graph(path).metadata() == data.metadata()
    assert not mark.exists()


@pytest.mark.parametrize("batch_size", BATCH_SIZES)
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("features", ["noise", "none"])
def test_every_model_learns_through_embeddings(model, features, batch_size):
    data = shop(150, 15, loyalty=0.9)
    del data[BOUGHT]
    if features == "none":
        del data["customer"].x
    recipe = make_recipe(model, shop_task(data))
    epochs = 20 if batch_size else 80
    result = train(
        recipe, 0, epochs, batch_size=batch_size and 32, num_neighbors=-1, progress=False
    )
    assert result.test_accuracy > 0.85  # Guessing gives a third.


@needs("pyg_lib")
@pytest.mark.parametrize("model", ["rgcn", "gat", "sage", "hgt"])
def test_mini_batches_pick_the_right_embeddings(model):
    recipe = make_recipe(model, shop_task(changed("customer", x=None)))
    trained = train(recipe, epochs=5, progress=False).model
    sampled, whole = predict(trained, recipe, 70, -1), predict(trained, recipe)
    assert_close(sampled.probabilities, whole.probabilities, torch.float32)


@pytest.mark.parametrize("batch_size", BATCH_SIZES)
@pytest.mark.parametrize("model", MODELS)
def test_an_untidy_graph_trains_and_is_not_modified(model, batch_size):
    target, item, given = "entity", "type v1.0", shop(60)
    data = HeteroData()
    data[target].update({"x": given["customer"].x[:, 0].int(), "y": given["customer"].y.int()})
    data[target, "buys", item].edge_index = given[BUYS].edge_index
    data[target, "buys", item].edge_weight = torch.arange(360) % 3
    data[target, "to", target].edge_index = torch.empty(2, 0, dtype=torch.int32)
    data["maker", "makes", item].edge_index = torch.arange(30).repeat(2, 1)
    data["alone"].x = torch.ones(3, 2)
    before = copy.deepcopy(data.to_dict())
    recipe = make_recipe(model, Task("mine", data, target, [[(target, item), (item, target)]]))
    result = train(recipe, epochs=2, batch_size=batch_size, progress=False, predict=True)
    assert result.predictions.probabilities.shape == (60, 3)
    assert len(embed(result.model, recipe.task.data)) == 60
    torch.testing.assert_close(data.to_dict(), before, rtol=0, atol=0)


def test_a_misspelt_target_lists_the_types_and_is_not_added():
    data = shop()
    with pytest.raises(ValueError, match=r"'custmer' is not one of .*\['customer', 'product'\]"):
        Task("shop", data, "custmer")
    assert data.node_types == ["customer", "product"]


@pytest.fixture
def command(tmp_path, capsys, monkeypatch):
    """Trains on ``data``, saved as shop.pt in an empty working folder."""
    monkeypatch.chdir(tmp_path)

    def train_on(data, arguments=""):
        torch.save(data, "shop.pt")
        usual = "train --data shop.pt --target customer --device cpu --epochs 2"
        return run(capsys, *f"{usual} {arguments}".split())

    return train_on


def with_views():
    data = shop()
    data["customer", "views", "product"].edge_index = data[BUYS].edge_index[:, ::2]
    return data


def in_row_5(value):
    return lambda x: x.double().index_fill(0, torch.tensor([5]), value)


PATHS = "--model han-metapaths --metapath"


@pytest.mark.parametrize(
    ("make", "arguments", "message"),
    [
        (lambda: changed("customer", x=in_row_5(torch.nan)), "", "NaN or infinite .* row 5"),
        (lambda: changed("customer", x=in_row_5(-1e300)), "", "infinite as torch.float32"),
        (lambda: changed("customer", x=lambda x: x * 1e38), "", "became NaN or infinite in epoch"),
        (lambda: changed("customer", x=np.asarray), "", "x must be a tensor .* NumPy arrays"),
        (lambda: changed("customer", y=lambda y: y[:9]), "", "different numbers of nodes"),
        (lambda: changed(BUYS, edge_index=lambda e: e + 1), "", "'customer' node 300, but"),
        (lambda: changed(BUYS, edge_index=torch.t), "", r"must have shape \[2, edges\]"),
        (lambda: changed(BUYS, edge_index=torch.Tensor.float), "", "must hold integers"),
        (lambda: without(BUYS, BOUGHT), "", "No edge type touches the target"),
        (lambda: without(BOUGHT), "--no-reverse-edges", "No edge type leads to the target"),
        (lambda: Data(torch.ones(2, 2)), "", "neither a HeteroData"),
        (lambda: [shop()], "", "of the type list"),
        (shop, "--target product", r"the node types with a y are \['customer'\]"),
        (shop, "--data absent.pt", "No such file"),
        (shop, f"--data {__file__}", "is damaged, or is not from a plain torch.save"),
        (shop, "--model han-metapaths", "Give --metapath customer OTHER_TYPE customer"),
        (shop, f"{PATHS} customer prodcut customer", "three or more of the node types"),
        (shop, f"{PATHS} customer likes product customer", "'likes'.* is not one of"),
        (shop, f"{PATHS} product customer product", "must start and end at the target"),
        (with_views, f"{PATHS} customer product customer", "name the relation"),
    ],
)
def test_a_fault_is_named(command, make, arguments, message):
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        command(make(), arguments)


def test_meta_paths_are_named_on_the_command_line(command):
    paths = "customer buys product customer --metapath customer views product customer"
    _, result = command(with_views(), f"{PATHS} {paths}")
    assert list(result["semantic_weights"]) == [
        f"customer-{relation}-product-rev_buys-customer" for relation in ("buys", "views")
    ]


@pytest.mark.parametrize("batch_size", BATCH_SIZES)
def test_predictions_cover_every_node_and_agree_with_the_score(command, batch_size, caplog):
    data, y = without(BOUGHT), shop()["customer"].y
    data["customer"].y[250:] = -1
    sampling = f"--batch-size {batch_size} --num-neighbors 4" if batch_size else ""
    output, result = command(data, f"--predictions new/out.csv --epochs 10 {sampling}")
    with open("new/out.csv") as file:
        rows = list(csv.DictReader(file))
    assert [int(row["node"]) for row in rows] == list(range(300))
    right = torch.tensor([int(row["prediction"]) for row in rows]) == y
    tested = [at for at, row in enumerate(rows) if row["split"] == "test"]
    assert result["test_accuracy"] == pytest.approx(int(right[tested].sum()) / 50)
    assert right[250:].float().mean() > 0.7 and {row["split"] for row in rows[250:]} == {""}
    assert all(float(row[f"probability_{row['prediction']}"]) >= 1 / 3 for row in rows)
    assert "unknown for 50 nodes" in output and f"{BOUGHT} was added" in caplog.text


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("shop.pt", "overwrite the file of --data"),
        ("folder/../run.pt", "overwrite the file of --checkpoint"),
        ("folder", "not a plain file"),
        ("shop.pt/out.csv", "cannot be written"),
    ],
)
def test_a_bad_path_for_predictions_is_refused_before_training(command, path, message):
    os.mkdir("folder")
    with pytest.raises(SystemExit, match=message):
        command(shop(), f"--predictions {path} --checkpoint run.pt")
    assert sorted(os.listdir()) == ["folder", "shop.pt"]
    assert load_graph("shop.pt").metadata() == shop().metadata()
