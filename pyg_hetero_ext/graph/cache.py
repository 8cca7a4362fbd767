"""The plan cache.

An entry is found by address and then compared, element by element, with a private copy of the
tensors that it was built from: version counters miss edits through ``.data`` or NumPy, and
inference tensors have none. It is dropped when the memory of any of those tensors is freed.
"""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, UntypedStorage

Built = TypeVar("Built")

# Plans for views of one tensor may together cover it this many times; then the oldest go.
_VIEW_COVER = 32


class _Entry(NamedTuple):
    plan: Any
    copies: list[Tensor] | None  # None if the tensors are frozen
    watchers: list[weakref.ref]
    covered_bytes: int


_shelves: "weakref.WeakKeyDictionary[UntypedStorage, dict[Hashable, _Entry]]"
_shelves = weakref.WeakKeyDictionary()
_frozen: "weakref.WeakSet[UntypedStorage]" = weakref.WeakSet()


def freeze(tensor: Tensor) -> Tensor:
    """A copy that its holder promises never to edit, so that look-ups skip the comparison."""
    with torch.inference_mode(False):
        copy = tensor.detach().clone(memory_format=torch.contiguous_format)
    _frozen.add(copy.untyped_storage())
    return copy


def size() -> int:
    return sum(len(shelf) for shelf in list(_shelves.values()))


def lookup(tensors: Sequence[Tensor], options: Hashable, build: Callable[[], Built]) -> Built:
    """``build()``, reused for as long as ``tensors`` keep their content."""
    filled = [tensor for tensor in tensors if tensor.numel()]
    key = (options, *[(t.data_ptr(), t.shape, t.stride(), t.dtype, t.device) for t in tensors])
    owner = (filled or tensors)[0].untyped_storage()
    entry = _shelves.get(owner, {}).get(key)
    if entry is not None and (entry.copies is None or _unchanged(filled, entry.copies)):
        return entry.plan

    on_cuda = tensors[0].is_cuda
    with torch.inference_mode(False), torch.no_grad():
        frozen = all(tensor.untyped_storage() in _frozen for tensor in filled)
        copies = None if frozen else [tensor.clone() for tensor in _packed(filled)]
        plan = build()
    if on_cuda:  # Another stream may be the next to read the plan.
        torch.cuda.current_stream(tensors[0].device).synchronize()

    owner_ref = weakref.ref(owner)

    def forget(_: weakref.ref) -> None:
        storage = owner_ref()
        if storage is not None:
            _shelves.get(storage, {}).pop(key, None)

    watchers = [weakref.ref(tensor.untyped_storage(), forget) for tensor in filled[1:]]
    shelf = _shelves.setdefault(owner, {})
    shelf[key] = _Entry(plan, copies, watchers, filled[0].nbytes if filled else 1)
    _trim(shelf, _VIEW_COVER * max(owner.nbytes(), 1), key)
    return plan


def _trim(shelf: dict[Hashable, _Entry], budget: int, newest: Hashable) -> None:
    entries = list(shelf.items())
    excess = sum(entry.covered_bytes for _, entry in entries) - budget
    for key, entry in entries:
        if excess <= 0 or key == newest:
            return
        shelf.pop(key, None)
        excess -= entry.covered_bytes


def _packed(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """On a GPU each comparison waits for the device, so many tensors become one."""
    if len(tensors) <= 2 or tensors[0].is_cpu or any(t.is_floating_point() for t in tensors):
        return tensors
    return [torch.cat([tensor.reshape(-1) for tensor in tensors])]


def _unchanged(tensors: Sequence[Tensor], copies: Sequence[Tensor]) -> bool:
    if tensors[0].is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "A CUDA graph cannot capture the check that edge_index is unchanged: pass "
            "conv.plan(...) in its place, and run one step before capturing"
        )
    return all(map(torch.equal, _packed(tensors), copies))
