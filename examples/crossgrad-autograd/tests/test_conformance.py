import autograd.numpy as anp

from crossgrad.testing import Conformance


def dense(params, x):
    return anp.tanh(x @ params["weight"] + params["bias"])


def embedding(params, ids, mask):
    return params["table"][ids] * mask[..., None]


class TestAutograd(Conformance):
    framework = "autograd"
    lacks = (
        "dropout", "batch_norm", "freezing", "shared_natives", "native_optimizer", "native_files", "resize",
        "mixed_precision", "threads",
    )  # fmt: skip

    def dense(self, weight, bias):
        return dense, {"weight": weight, "bias": bias}

    def embedding(self, table):
        return embedding, {"table": table}
