"""Python threads that help with a launch where torch's OpenMP threads cannot, as on Windows.

``ThreadPoolExecutor`` costs more for each call, and refuses work once the main thread has ended.
"""

import functools
import os
from collections.abc import Callable
from queue import SimpleQueue
from threading import Lock, Thread
from typing import Any


def _help(requests: SimpleQueue) -> None:
    while True:
        work, launch, claim = requests.get()
        if claim.acquire(blocking=False):
            work(launch)
            claim.release()


@functools.cache
def _requests(helpers: int) -> SimpleQueue:
    requests: SimpleQueue = SimpleQueue()
    for _ in range(helpers):
        Thread(target=_help, args=(requests,), name="pyg_hetero_ext", daemon=True).start()
    return requests


if hasattr(os, "register_at_fork"):  # A child has none of its parent's threads.
    os.register_at_fork(after_in_child=_requests.cache_clear)


def share(work: Callable[[Any], None], launch: Any, helpers: int) -> None:
    """Calls ``work(launch)`` here, and in each helper that is free before that call returns."""
    requests, claims = _requests(helpers), [Lock() for _ in range(helpers)]
    try:
        for claim in claims:
            requests.put((work, launch, claim))
        work(launch)
    finally:  # Even after Ctrl-C, the tensors must outlive the helpers' last tasks.
        for claim in claims:
            claim.acquire()  # Waits for a helper that has begun, and turns a late one away.
