"""Every group of operations, as one object."""

from ._arrange import Arrange
from ._blocks import BlockAlgebra
from ._elementwise import Elementwise
from ._network import Network
from ._random import Random
from ._transforms import Transforms


class Ops(Random, Elementwise, Arrange, Network, BlockAlgebra, Transforms):
    """One framework's portable operations, which take and return its own arrays. Get one with `get_ops`."""
