"""Fast drop-in layers for heterogeneous graphs in PyTorch Geometric."""

__version__ = "0.3.0"
