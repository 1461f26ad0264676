"""Factories of Gluon blocks."""

import numpy as np

from crossgrad_mxnet import import_mxnet

nn = import_mxnet().gluon.nn


def block(width, rate=0.0):
    """Its first layer's shape waits for the first input."""
    print("NumPy", np.__version__)
    net = nn.HybridSequential()
    net.add(nn.Dense(width, activation="tanh"), nn.Dropout(rate))
    net.initialize()
    net.hybridize()
    return net
