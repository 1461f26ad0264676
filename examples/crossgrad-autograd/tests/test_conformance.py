import autograd.numpy as anp
import numpy as np

from crossgrad.testing import Conformance


def dense(params, x):
    return anp.tanh(x @ params["weight"] + params["bias"])


def embedding(params, ids, mask):
    return params["table"][ids] * mask[..., None]


def dropout(x, train):
    return x * (np.random.random(x.shape) < 0.5) * 2 if train else x


def batch_norm(params, state, x, train):
    used = {"mean": x.mean(0), "variance": x.var(0)} if train else state
    new_state = {name: 0.9 * state[name] + 0.1 * used[name] for name in state}
    return (x - used["mean"]) / anp.sqrt(used["variance"] + 1e-5), new_state


class TestAutograd(Conformance):
    framework = "autograd"
    lacks = (
        "freezing", "shared_natives", "submodule_modes", "lazy_layers", "own_losses", "constraints",
        "native_optimizer", "native_files", "resize", "mixed_precision", "unconvertible_arrays",
    )  # fmt: skip

    def dense(self, weight, bias):
        return dense, {"weight": weight, "bias": bias}

    def embedding(self, table):
        return embedding, {"table": table}

    def dropout(self):
        return dropout

    def batch_norm(self, width):
        return batch_norm, None, {"mean": np.zeros(width, "f"), "variance": np.ones(width, "f")}
