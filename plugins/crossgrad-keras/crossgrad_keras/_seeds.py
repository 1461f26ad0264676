"""The source of seeds for generators that the user gave none."""

import random

_seeds = random.Random()


def current_seeds() -> random.Random:
    return _seeds


def restart_seeds(value: int) -> None:
    global _seeds
    _seeds = random.Random(f"crossgrad-keras {value}")  # the prefix sets it apart from Keras's own sequence
