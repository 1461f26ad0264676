"""A small NumPy framework, a right plugin for it, and the faults that can be planted in that plugin."""
