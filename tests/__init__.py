import os

# OpenMP reads this when torch is imported. A spinning thread would starve the other workers.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import torch

# Triton reads this when it is imported, which importing PyG can cause.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
