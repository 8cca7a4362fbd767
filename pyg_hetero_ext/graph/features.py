"""Node features whose zeros are worth skipping: sparse tensors, and dense bags of words.

They are read anew in each call: proving that they are unchanged would cost as much as that.
"""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from pyg_hetero_ext.checks import check_sparse
from pyg_hetero_ext.kernels.csr import Csr

_SAMPLE_ROWS = 32


def densify(x: Tensor, name: Any = "x") -> Tensor:
    if x.layout == torch.strided:
        return x
    check_sparse(name, x)
    return x.to_dense()


def non_zeros(kit: ModuleType, name: str, x: Tensor, dtype: torch.dtype) -> Csr | None:
    """``x`` with values in ``dtype``, or ``None`` if it is better left dense."""
    policy = kit.POLICY
    if x.layout == torch.sparse_coo:  # MPS cannot convert it to torch's compressed layout.
        check_sparse(name, x)
        if x.dense_dim():
            return None
        x = x.detach()
        row, col = x._indices().int()
        found = Csr.from_entries(row, col, (x.size(0), x.size(1)), x._values())
    elif x.layout != torch.strided:
        check_sparse(name, x)
        x = x.detach().to_sparse_csr()
        ptr, col = x.crow_indices().int().contiguous(), x.col_indices().int().contiguous()
        found = Csr(ptr, col, x.size(1), x.values())
    elif x.requires_grad or x.shape[1] < policy.scan_width or x.numel() < max(policy.scan_from, 1):
        return None
    else:
        sample = x[:: max(x.size(0) // _SAMPLE_ROWS, 1)]
        share, most = int(sample.count_nonzero()) / sample.numel(), min(1.5 * policy.max_density, 1)
        if share > policy.max_density:
            return None
        # The scan reserves memory for the share that it is given, so the likely one goes first.
        for allowed in sorted({min(2 * share + 2**-9, most), most}):
            if found := kit.compress(x.contiguous(), allowed):
                break
    if found is not None and found.value is not None:
        found.value = found.value.to(dtype).contiguous()
    return found
