"""Whether the code is being recorded."""

import operator

import torch
from torch._C._functorch import TransformType, get_interpreter_stack
from torch.autograd import forward_ad


def is_traced() -> bool:
    """Whether tensors may be stand-ins, whose data only an operator can read."""
    return (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack() > 0
    )


def needs_twin() -> bool:
    """Whether something is at work that can follow neither a kernel nor a custom op."""
    if torch.compiler.is_compiling():
        return torch.onnx.is_in_onnx_export()
    if forward_ad._current_level >= 0:
        return True
    transforms = get_interpreter_stack()
    return bool(transforms) and any([own.key() != TransformType.Grad for own in transforms])


# A size as a plain integer. Traced code is then specialised on it, which int() does not ensure.
constant = operator.index
