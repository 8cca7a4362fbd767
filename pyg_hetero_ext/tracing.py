"""Whether the code is being recorded, and what it may then ask about its tensors."""

from typing import Any

import torch


def is_traced() -> bool:
    """Whether tensors may be stand-ins, whose data only an operator can read."""
    return (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack() > 0
    )


def worthwhile(condition: Any) -> bool:
    """A condition on sizes that only picks the faster of two ways.

    In an exported program it is false, or the program would refuse the sizes on the other side.
    """
    # In torch 2.7, is_exporting() is also true under torch.compile.
    return not torch.compiler._is_exporting_flag and condition
