"""A program that would crash if the torch plugin did not look after triton. `git-demo` runs it.

TensorFlow is loaded before crossgrad can do anything about it. The demo itself covers the other order.
"""

import keras
import torch

import crossgrad as cg

layer = cg.embed(keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)]), "torch")
optimizer = torch.optim.Adam(layer.parameters())  # This imports triton.
layer(torch.ones(3, 2)).sum().backward()
optimizer.step()

import triton  # noqa: E402
import triton.language as tl  # noqa: E402
from triton.backends.compiler import GPUTarget  # noqa: E402


@triton.jit
def double(x):
    tl.store(x, 2 * tl.load(x))


# Its LLVM must still work. Compiling for a GPU does not need one.
source = triton.compiler.ASTSource(double, {"x": "*fp32"})
assert ".entry double" in triton.compile(source, target=GPUTarget("cuda", 80, 32)).asm["ptx"]
