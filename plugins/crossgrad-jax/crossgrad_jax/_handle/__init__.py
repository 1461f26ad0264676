"""Wrapped functions, and models of Flax, Haiku and Equinox, each as named arrays and a pure call."""
