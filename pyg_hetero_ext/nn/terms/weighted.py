"""One head of attention over few edges, as a linear term that its softmax weights.

The attention operator needs every source projected, once for each relation. In a sampled batch most
of those rows are never read. A relational product multiplies only the slots that have edges.
"""

from pyg_hetero_ext.nn.terms.attention import attention_batches
from pyg_hetero_ext.nn.terms.linear import LinearTerm
from pyg_hetero_ext.nn.terms.totals import ALONE_FROM, Job, Totals
from pyg_hetero_ext.ops.attention import attention_weights
from pyg_hetero_ext.plan.graph import replaced
from pyg_hetero_ext.tracing import worthwhile

# Destination types then go apart, so that autograd can skip those that the loss ignores. For fewer
# relations that saves less than it costs to read the inputs again.
_MANY = 32


def weigh_sparse_relations(totals: Totals, jobs: list[Job]) -> tuple[list[Job], list[Job]]:
    """Linear jobs for the attention jobs that gain from it; and the other attention jobs."""
    gains = [_gains(totals, job) for job in jobs]
    chosen = [job for job, gain in zip(jobs, gains, strict=True) if gain]
    if not worthwhile(sum([job.size[0] for job in chosen]) >= ALONE_FROM):
        return [], jobs
    by_destination: dict[str | None, list[Job]] = {}
    for job in chosen:
        by_destination.setdefault(job.key[2] if len(chosen) >= _MANY else None, []).append(job)
    linear, batches = [], []
    for members in by_destination.values():
        batches += attention_batches(totals, members, together=True, with_values=False)
    for batch in batches:
        # In float64, since a hub's weights are summed one by one.
        logits = replaced(batch.logits, src=batch.logits.src.double())
        alpha = attention_weights(batch.graph, logits).view(-1).to(batch.logits.src.dtype)
        shares = alpha.split_with_sizes([job.num_edges for job in batch.jobs])
        for job, share in zip(batch.jobs, shares, strict=True):
            term = job.term
            messages = (term.x_src, term.x_dst, job.adjacency, term.weight_src, "sum", share)
            weighted = LinearTerm(*messages, term.root, term.bias, False, term.transposed)
            linear.append(replaced(job, term=weighted))
    return linear, [job for job, gain in zip(jobs, gains, strict=True) if not gain]


def _gains(totals: Totals, job: Job) -> bool:
    term = job.term
    plain = not term.self_loops and term.weight_src is not None and term.x_dst is not None
    if not (plain and term.x_src.is_cpu and term.att_src.size(1) == 1):
        return False
    few = worthwhile(job.num_edges <= job.size[0])
    return few and totals.features(totals.number(term.x_src)) is None
