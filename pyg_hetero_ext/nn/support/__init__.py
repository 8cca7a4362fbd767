"""What the layers share: base classes, keys for types, lazy sizes."""
