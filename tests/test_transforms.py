import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.transforms import AddMetaPaths

from pyg_hetero_ext.experiments.datasets import METAPATHS
from pyg_hetero_ext.experiments.synthetic import synthetic_dblp
from pyg_hetero_ext.nn import HANConv, RGCNConv
from pyg_hetero_ext.transforms import AddNamedMetaPaths, RelationalNorm
from tests.helpers import assert_close, typed_edges

PATHS = METAPATHS["author"]


def test_metapaths_are_pygs_under_readable_names():
    data = synthetic_dblp(40, 60, 40)
    ours = AddNamedMetaPaths(PATHS, weighted=True, drop_orig_edge_types=True)(data)
    theirs = AddMetaPaths(PATHS, weighted=True, drop_orig_edge_types=True)(data)
    assert [kind[1] for kind in ours.edge_types] == ["APA", "APCPA", "APTPA"]
    assert list(ours.metapath_dict) == ours.edge_types
    for found, expected in zip(ours.edge_stores, theirs.edge_stores, strict=True):
        assert_close(found.to_dict(), expected.to_dict())
    conv = HANConv(-1, 4, ours.metadata(), targets="author")
    _, weights = conv(ours.x_dict, ours.edge_index_dict, return_attention_weights=True)
    assert list(weights.semantic) == ours.edge_types
    assert "co-author" in AddNamedMetaPaths({"co-author": PATHS[0]})(data).edge_types[-1]
    assert len(data.edge_types) == 6


def test_a_metapath_that_cannot_fit_is_refused_with_its_size():
    data = synthetic_dblp(400_000, 400_000, 4, terms_per_paper=1, words=4)
    with pytest.raises(MemoryError, match=r"APCPA has about [\d,]{13,} edges .* GB"):
        AddNamedMetaPaths([PATHS[1]])(data)


def test_the_limit_counts_edges_not_walks():
    data = synthetic_dblp(400, 1000, 200)
    edges = AddNamedMetaPaths([PATHS[0]])(data)["APA"].edge_index.size(1)
    allowed = AddNamedMetaPaths([PATHS[0]], max_edges=int(1.2 * edges))(data)
    assert allowed["APA"].num_edges == edges
    with pytest.raises(MemoryError, match="APA"):
        AddNamedMetaPaths([PATHS[0]], max_edges=int(0.8 * edges))(data)


def test_bad_metapaths():
    with pytest.raises(ValueError, match="not a chain"):
        AddNamedMetaPaths([[("author", "paper"), ("term", "paper")]])
    with pytest.raises(ValueError, match="pass a dict"):
        AddNamedMetaPaths([PATHS[0], PATHS[0]])
    with pytest.raises(ValueError, match=r"ATA needs \('author', 'term'\)"):
        AddNamedMetaPaths([[("author", "term"), ("term", "author")]])(synthetic_dblp(4, 4, 4))


@pytest.mark.parametrize("weight", [None, torch.linspace(0.5, 2, 90)])
def test_stored_coefficients_equal_the_layers_own(weight):
    edge_index, edge_type = typed_edges()
    data = Data(torch.randn(17, 6), edge_index, edge_type=edge_type, edge_weight=weight)
    sym, summed = RGCNConv(6, 4, 5, norm="sym"), RGCNConv(6, 4, 5, aggr="sum")
    summed.load_state_dict(sym.state_dict())
    stored = RelationalNorm()(data).edge_weight
    graph = (data.x, edge_index, edge_type)
    assert_close(summed(*graph, stored), sym(*graph, weight), torch.float32)
