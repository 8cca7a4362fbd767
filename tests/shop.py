"""A synthetic graph of customers and products, as a user might bring it."""

import torch
from torch_geometric.data import HeteroData

from pyg_hetero_ext.experiments import Task

BUYS, BOUGHT = ("customer", "buys", "product"), ("product", "rev_buys", "customer")
METAPATHS = [[("customer", "product"), ("product", "customer")]]


def shop(customers=300, products=30, loyalty=0.8, purchases=6):
    """A customer's label is the aisle, of three, in which they mostly buy.

    Customers' features are noise and products have none, so only embeddings reveal the label.
    """
    generator = torch.Generator().manual_seed(0)
    data, buyer = HeteroData(), torch.arange(customers).repeat_interleave(purchases)
    stays = torch.rand(len(buyer), generator=generator) < loyalty
    aisle = torch.where(stays, buyer % 3, torch.randint(3, buyer.shape, generator=generator))
    bought = torch.randint(products // 3, buyer.shape, generator=generator) * 3 + aisle
    data["customer"].x = torch.randint(-2, 3, (customers, 4), generator=generator).float()
    data["customer"].y = torch.arange(customers) % 3
    data["product"].num_nodes = products
    data[BUYS].edge_index = torch.stack([buyer, bought])
    data[BOUGHT].edge_index = torch.stack([bought, buyer])
    return data


def labels_of_kind(kind, customers=300):
    """Labels that follow from the aisle, with every fifth customer's unknown."""
    aisle = torch.arange(customers) % 3
    y = {
        "single": aisle.float(),
        "multi": torch.stack([aisle == 0, aisle != 1, aisle != 2], 1).float(),
        "real": 50_000 + 9_000.5 * aisle,
    }[kind]
    y[::10], y[5::10] = -1, torch.nan
    return y


def shop_task(data=None, **options):
    return Task("shop", shop() if data is None else data, "customer", METAPATHS, **options)
