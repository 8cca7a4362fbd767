"""From a layer's terms to a few operator calls, which later calls of the layer replay."""
