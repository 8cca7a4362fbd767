"""Fast drop-in layers for heterogeneous graphs in PyTorch Geometric."""

__version__ = "0.1.0"
