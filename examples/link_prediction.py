"""Link prediction on FB15k-237: a block R-GCN encoder and a DistMult decoder.

Each step hides a random batch of training triples from the encoder, which sees half of the
others, and scores that batch against every entity. The step with the best filtered validation
MRR is tested.
"""

import argparse
import copy
import time

import torch
import torch.nn.functional as F
from torch_geometric.datasets import RelLinkPredDataset
from tqdm import trange

from pyg_hetero_ext.nn import RGCNConv

BLOCK_WIDTH = 5


class LinkPredictor(torch.nn.Module):
    def __init__(self, entities, relations, width):
        super().__init__()
        self.entity = torch.nn.Parameter(0.1 * torch.randn(entities, width))
        self.relation = torch.nn.Parameter(torch.randn(relations, width))
        self.conv = RGCNConv(width, width, relations, num_blocks=width // BLOCK_WIDTH, norm="node")

    def encode(self, triples):
        z = self.conv(self.entity, triples[::2], triples[1])
        return F.dropout(z, 0.2, self.training)

    def score(self, z, triples):
        """[triples, entities]: DistMult's score of each entity as the tail."""
        return (z[triples[0]] * self.relation[triples[1]]) @ z.t()


def with_inverses(triples, relations):
    """Predicting a head is predicting the tail of the inverse relation."""
    head, relation, tail = triples
    return torch.cat([triples, torch.stack([tail, relation + relations, head])], 1)


def load(args):
    """The training, validation and test triples, each [3, triples]: head, relation, tail."""
    if args.synthetic:  # Relation r leads from group g to group g + r + 1, of 40 groups of 5.
        head, relation, member = torch.cartesian_prod(*map(torch.arange, (200, 3, 5))).t()
        triples = torch.stack([head, relation, (head // 5 + relation + 1) % 40 * 5 + member])
        return triples[:, torch.randperm(3000)].split([2400, 300, 300], 1)
    data = RelLinkPredDataset(args.root, "FB15k-237")[0]
    edges = [(data[f"{s}_edge_index"], data[f"{s}_edge_type"]) for s in ("train", "valid", "test")]
    return [torch.stack([index[0], kind, index[1]]) for index, kind in edges]


@torch.no_grad()
def filtered_mrr(model, graph, queries, known):
    """Other true tails are left out of each ranking; ties count half."""
    z, stride = model.eval().encode(graph), model.relation.size(0)
    keys, order = (known[0] * stride + known[1]).sort()
    tails, ranks = known[2, order], []
    for batch in queries.split(1000, 1):
        scores = model.score(z, batch)
        true = scores.gather(1, batch[2, :, None])
        key = batch[0] * stride + batch[1]
        first = torch.searchsorted(keys, key)
        counts = torch.searchsorted(keys, key, right=True) - first
        row = torch.repeat_interleave(counts)
        entry = (
            torch.arange(row.numel(), device=row.device) + (first - counts.cumsum(0) + counts)[row]
        )
        scores[row, tails[entry]] = -torch.inf
        ranks.append(1 + (scores > true).sum(1) + (scores == true).sum(1) / 2)
    return float(torch.cat(ranks).reciprocal().mean())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", default="data/RelLinkPred")
    parser.add_argument("--synthetic", action="store_true", help="a small generated graph instead")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--width", type=int, default=100, help=f"a multiple of {BLOCK_WIDTH}")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    torch.manual_seed(0)
    splits = [triples.to(args.device) for triples in load(args)]
    found = torch.tensor([run(args, splits, seed) for seed in range(args.seeds)])
    spread = f" +- {found.std():.3f} over {args.seeds} seeds" if args.seeds > 1 else ""
    print(f"filtered test MRR {found.mean():.3f}{spread}")


def run(args, splits, seed):
    torch.manual_seed(seed)
    train, everything = splits[0], torch.cat(splits, 1)
    entities, relations = int(everything[::2].max()) + 1, int(everything[1].max()) + 1
    graph, valid, test, known = (with_inverses(t, relations) for t in (*splits, everything))
    model = LinkPredictor(entities, 2 * relations, args.width).to(args.device)
    optimizer = torch.optim.Adam(model.parameters(), 0.01, fused=True)
    batch_size, best, start = min(1024, train.size(1) // 10), -1.0, time.perf_counter()
    for step in trange(1, args.steps + 1):
        shuffled = train[:, torch.randperm(train.size(1), device=train.device)]
        hidden = with_inverses(shuffled[:, :batch_size], relations)
        z = model.train().encode(with_inverses(shuffled[:, train.size(1) // 2 :], relations))
        optimizer.zero_grad()
        F.cross_entropy(model.score(z, hidden), hidden[2]).backward()
        optimizer.step()
        if step % 250 == 0 or step == args.steps:
            mrr = filtered_mrr(model, graph, valid, known)
            if mrr > best:
                best, weights = mrr, copy.deepcopy(model.state_dict())
    model.load_state_dict(weights)
    print(f"seed {seed}: validation MRR {best:.3f} after {time.perf_counter() - start:.0f} s")
    return filtered_mrr(model, graph, test, known)


if __name__ == "__main__":
    main()
