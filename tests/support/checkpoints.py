"""Small models, and ways to edit a checkpoint that share no code with crossgrad's reader and writer."""

import json
import zlib

import numpy as np

import crossgrad as cg

X = np.random.default_rng(0).normal(size=(5, 3)).astype("f")


def small(seed, hidden=4):
    cg.seed(seed)
    return cg.chain(cg.Linear(hidden, n_in=3), cg.Dropout(0.25), cg.Linear(2)).initialize(X)


def _unused(params, x):
    return x


def holding(params, framework="numpy", **options):
    """Return a model whose weights are these arrays."""
    return cg.wrap(_unused, framework=framework, params=params, **options)


def step(model, optimizer, times=1):
    for _ in range(times):
        output, backprop = model.begin_update(X)
        backprop(output - 1)
        model.finish_update(optimizer)
    return model


def values(model):
    named = model.get_params() | model.get_state()
    return {name: (array.dtype, array.shape, array.tobytes()) for name, array in named.items()}


def split(data):
    end = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:end]), data[end:]


def join(header, body):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + body


def manifest_of(data):
    return json.loads(split(data)[0]["__metadata__"]["crossgrad.manifest"])


def with_manifest(data, manifest):
    """Replace the manifest, with a checksum that is right for the new one."""
    header, body = split(data)
    text = json.dumps(manifest)
    header["__metadata__"]["crossgrad.manifest"] = text
    header["__metadata__"]["crossgrad.manifest_crc32"] = f"{zlib.crc32(text.encode()):08x}"
    return join(header, body)
