"""The cache of topologies.

An entry is found by address and then compared, element by element, with a private copy of the
tensors that it was built from: version counters miss edits through ``.data`` or NumPy, and
inference tensors have none. It goes when the memory of any of those tensors is freed, or when the
cache is full and it is the one that was used longest ago. A ``Plan``'s entries are never compared,
and stay for as long as it does.
"""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from pyg_hetero_ext import kernels
from pyg_hetero_ext.graph.topology import Topology
from pyg_hetero_ext.graph.wiring import Wiring, check_size
from pyg_hetero_ext.kernels import streams
from pyg_hetero_ext.kernels.csr import INDEX_LIMIT

MAX_GRAPHS, MAX_EDGES = 512, 2**24
# A step may go back and forth between a few large graphs, so these stay whatever their size.
ALWAYS_KEPT = 4

_Place = tuple[int, int, tuple[int, ...]]  # A tensor's address, number of elements and strides.


@dataclass(eq=False)
class Entry:
    """``places`` has each relation's edge index, or the only one and its types; or is empty.

    ``buffers`` are those of the ``Plan`` that the entry stands for.
    """

    topology: Topology
    copy: Tensor | None
    places: tuple[_Place, ...]
    is_typed: bool = False
    buffers: Sequence[Tensor] = ()
    scope: object = None
    watchers: list[weakref.ref] = field(default_factory=list)

    def share(self, step: Callable[..., None]) -> None:
        """Applies ``streams.built`` or ``streams.use`` to its tensors."""
        step(self, None, (self.topology.index, self.copy, self.buffers))


class _Recent(OrderedDict[Hashable, Entry]):
    """Entries in the order of their last use, within the bounds."""

    def __init__(self) -> None:
        super().__init__()
        self.edges, self.lock = 0, threading.RLock()

    def add(self, key: Hashable, entry: Entry) -> None:
        with self.lock:
            self.drop(key)
            self[key] = entry
            self.edges += entry.topology.num_edges
            while len(self) > MAX_GRAPHS or (self.edges > MAX_EDGES and len(self) > ALWAYS_KEPT):
                self.edges -= self.popitem(last=False)[1].topology.num_edges

    def drop(self, key: Hashable) -> None:
        with self.lock:
            entry = self.pop(key, None)
            self.edges -= 0 if entry is None else entry.topology.num_edges


_recent = _Recent()
_of_plans: dict[Hashable, Entry] = {}
_frozen: "weakref.WeakValueDictionary[_Place, Entry]" = weakref.WeakValueDictionary()
_newest: list[Hashable] = [None]


def size() -> int:
    return len(_recent) + len(_of_plans)


def _places_of(tensors: Sequence[Tensor]) -> tuple[_Place, ...]:
    addresses, counts = map(Tensor.data_ptr, tensors), map(Tensor.numel, tensors)
    return tuple(zip(addresses, counts, map(Tensor.stride, tensors)))


def freeze(
    tensors: Sequence[Tensor], topology: Topology, typed: bool, buffers: Sequence[Tensor]
) -> Entry:
    """Registers a ``Plan``'s tensors, which nobody edits, for as long as the result lives."""
    entry = Entry(topology, None, _places_of(tensors), typed, buffers)
    if topology.index.is_cuda:
        streams.notice(topology.index)
        if streams.several:
            entry.share(streams.built)
    _frozen.update({place: entry for place in entry.places if place[1]})
    return entry


def find(
    wiring: Wiring,
    tensors: Sequence[Tensor],
    sizes: Sequence[int],
    scope: object = None,
    sorted_side: int | None = None,
) -> Topology:
    """The topology of these edges, whose ids are checked against the numbers of nodes, ``sizes``.

    The caller promises not to edit edges while it passes one ``scope``, so they are compared once.
    """
    if max(sizes) >= INDEX_LIMIT:
        check_size(max(sizes))
    places = _places_of(tensors)
    loops = wiring.count_loops(sizes) if wiring.has_loops else ()
    key = (places, wiring.form, loops)
    if tensors[0].is_cuda:
        streams.notice(tensors[0])
        if streams.several:
            for known in (_of_plans.get(key), _recent.get(key), *map(_frozen.get, places)):
                if known is not None:
                    known.share(streams.use)
    entry = _of_plans.get(key) if _of_plans else None
    if entry is None:
        given, entry = tensors, _recent.get(key)
        if wiring.num_types:
            tensors = wiring.check_types(tensors)
        if entry is not None and (
            (scope is not None and entry.scope is scope) or _is_unchanged(wiring, tensors, entry)
        ):
            with _recent.lock:
                if key in _recent:
                    _recent.move_to_end(key)
        else:
            entry = _make(key, wiring, tensors, sizes, scope, sorted_side)
            if streams.several:
                entry.share(streams.built)
            _keep(key, entry, given)
        entry.scope, _newest[0] = scope, key
    if not wiring.fits(entry.topology, sizes):
        raise wiring.refuse(tensors, sizes)
    return entry.topology


def _is_unchanged(wiring: Wiring, tensors: Sequence[Tensor], entry: Entry) -> bool:
    copy, topology = entry.copy, entry.topology
    assert copy is not None
    if copy.device != tensors[0].device:  # Empty tensors have one address on every device.
        return False
    if copy.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "A CUDA graph cannot capture the check that edge_index is unchanged: pass "
            "conv.plan(...) in its place, and run one step before capturing"
        )
    if wiring.is_plain and len(tensors) == 1:
        return torch.equal(tensors[0], copy)
    large = topology.num_edges >= kernels.backend(copy.device).POLICY.compare_apart_from
    if not (large and wiring.is_plain):
        return torch.equal(wiring.join(tensors), copy)
    if wiring.num_types:
        return torch.equal(tensors[0], copy[:2]) and torch.equal(tensors[1], copy[2])
    return all(map(torch.equal, tensors, copy.split([t.shape[1] for t in tensors], 1)))


def _make(
    key: tuple[tuple[_Place, ...], Hashable, tuple[int, ...]],
    wiring: Wiring,
    tensors: Sequence[Tensor],
    sizes: Sequence[int],
    scope: object,
    sorted_side: int | None,
) -> Entry:
    places, _, loops = key
    if torch.is_inference_mode_enabled():  # A later backward pass may want to save these tensors.
        with torch.inference_mode(False):
            return _make(key, wiring, tensors, sizes, scope, sorted_side)
    filled = [place for place in places if place[1]]
    is_frozen = bool(filled) and filled[0] in _frozen and all(map(_frozen.__contains__, filled))
    topology = joined = None
    is_simple = wiring.is_plain and not loops
    if is_frozen and is_simple:
        topology = _from_parent(_frozen.get(filled[0]), wiring, places)
    if topology is None:
        joined, newest = wiring.join(tensors), _recent.get(_newest[0])
        if is_simple and filled and newest is not None and not wiring.num_types:
            topology = _from_parent(newest, wiring, places)
            checked = scope is not None and newest.scope is scope
            if topology is not None and not (checked or torch.equal(joined, topology.pairs())):
                topology = None
        if topology is None:
            topology = wiring.build(tensors, joined, loops, sorted_side)
        if topology is None:
            raise wiring.refuse(tensors, sizes)
    own = places if is_simple and not wiring.num_types else ()
    return Entry(topology, None if is_frozen else joined, own)


def _keep(key: Hashable, entry: Entry, tensors: Sequence[Tensor]) -> None:
    def forget(_: weakref.ref) -> None:
        _of_plans.pop(key, None)
        _recent.drop(key)

    filled = list(filter(Tensor.numel, tensors))
    owners: list[object] = list(map(Tensor.untyped_storage, filled))
    if entry.copy is None:  # A storage from another process outlives its memory; a plan does not.
        owners = list(map(_frozen.__getitem__, _places_of(filled)))
    entry.watchers = [weakref.ref(owner, forget) for owner in owners]
    if entry.copy is None:
        _of_plans[key] = entry
    else:
        _recent.add(key, entry)


def _from_parent(parent: Entry | None, wiring: Wiring, places: Sequence[_Place]) -> Topology | None:
    """The topology of some of another graph's relations, which is sorted already."""
    if parent is None or parent.is_typed != bool(wiring.num_types):
        return None
    if streams.several:
        parent.share(streams.use)
    topology, count = parent.topology, parent.topology.num_relations
    if parent.is_typed:
        fits = places == parent.places and count <= wiring.num_types
        return topology.padded(wiring.num_types) if fits else None
    if places == parent.places:
        return topology
    # Empty tensors all look alike. They become one more relation, after the parent's.
    numbers = dict(zip(parent.places, range(count)))
    relations = tuple([numbers.get(place, -1) if place[1] else count for place in places])
    # A selection cannot have more edges than its parent, as it might if a relation came twice.
    if -1 in relations or sum([place[1] for place in places]) > 2 * topology.num_edges:
        return None
    return topology.padded(count + 1).select(relations, True)
