"""Whether the code is being recorded."""

import operator

import torch


def is_traced() -> bool:
    """Whether tensors may be stand-ins, whose data only an operator can read."""
    return (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack() > 0
    )


# A size as a plain integer. Traced code is then specialised on it, which int() does not ensure.
constant = operator.index
