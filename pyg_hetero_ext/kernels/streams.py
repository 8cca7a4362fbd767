"""Cached tables that are built on one CUDA stream and read on another.

The caller cannot see these tables, so it can neither wait for them nor record their memory. As
long as each GPU has been used from one stream, ``several`` is false and nothing else is done.
Callers test it before they call ``built`` or ``use``.
"""

import dataclasses
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

several = False
# By GPU, the first stream's handle, and that stream. It built whatever has no ``_Origin``.
_first: dict[int, tuple[int, Any]] = {}


class _Origin(NamedTuple):
    """A table's GPU, the event after its building, and the streams that may read it."""

    gpu: int | None
    ready: Any
    readers: set[int]


def notice(tensor: Tensor) -> None:
    """Must come before the current stream builds or reads a table on this CUDA tensor's GPU."""
    global several
    gpu = tensor.get_device()
    handle = torch._C._cuda_getCurrentRawStream(gpu)
    if gpu not in _first:
        _first.setdefault(gpu, (handle, torch.cuda.current_stream(gpu)))
    if _first[gpu][0] != handle:
        several = True


def built(owner: Any, key: Hashable, table: Any) -> None:
    """Notes on ``owner`` that the current stream has just built ``table``."""
    gpu = _gpu_of(table)
    if gpu is not None and not torch.cuda.is_current_stream_capturing():
        ready = torch.cuda.current_stream(gpu).record_event()
        _origins(owner)[key] = _Origin(gpu, ready, {torch._C._cuda_getCurrentRawStream(gpu)})


def use(owner: Any, key: Hashable, table: Any) -> None:
    """Once for each stream: waits until ``table`` is built, and keeps its memory from reuse."""
    origins = _origins(owner)
    if key not in origins:
        gpu = _gpu_of(table)
        origins[key] = _Origin(gpu if gpu in _first else None, None, set())
    gpu, ready, readers = origins[key]
    if gpu is None:
        return
    handle = torch._C._cuda_getCurrentRawStream(gpu)
    # A capture must not wait for work outside it, and begins by waiting for the whole device.
    if handle in readers or torch.cuda.is_current_stream_capturing():
        return
    stream = torch.cuda.current_stream(gpu)
    stream.wait_event(_first[gpu][1].record_event() if ready is None else ready)
    for tensor in _tensors(table):
        tensor.record_stream(stream)
    readers.add(handle)


def _origins(owner: Any) -> dict[Hashable, _Origin]:
    """They lie among the memoised results, which stay out of pickles."""
    return owner.__dict__.setdefault("_memo", {}).setdefault(_Origin, {})


def _gpu_of(table: Any) -> int | None:
    return next(map(Tensor.get_device, _tensors(table)), None)


def _tensors(table: Any) -> Iterator[Tensor]:
    if isinstance(table, Tensor):
        if table.is_cuda and table.numel():
            yield table
        return
    if dataclasses.is_dataclass(table):
        table = [getattr(table, field.name) for field in dataclasses.fields(table)]
    if isinstance(table, (tuple, list, dict)):
        for part in list(table.values()) if isinstance(table, dict) else table:
            yield from _tensors(part)
