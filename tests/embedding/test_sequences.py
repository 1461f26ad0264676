"""Random sequences of what users do to an embedded model, against the same sequence in torch alone.

The guest is a dense layer of one framework and torch's batch norm. Its weight is large, and the edits keep
its sum or its norm or touch one element, so that only an exact comparison notices them.
"""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import hosts
from support.host_users import USERS
from support.networks import as_model, dense, dense_weights

import crossgrad as cg
from crossgrad._kernel.discovery import get_framework
from crossgrad._kernel.loading import hooks_of

WIDTH, ROWS, LR, LENGTH = 72, 8, 0.01, 40
GUESTS = ["numpy", *hosts.HOSTS]


def swap_rows(rng):
    first, second = rng.choice(WIDTH, 2, replace=False)

    def change(array):
        array[[first, second]] = array[[second, first]]
        return array

    return change


def flip_signs(rng):
    """Two flips leave the sum of the bytes, read as integers, as it was."""
    row, columns = rng.integers(WIDTH), 2 * rng.choice(WIDTH // 2, 2, replace=False) + 1

    def change(array):
        array[row, columns] *= -1
        return array

    return change


def move_one_element(rng):
    index = tuple(rng.integers(WIDTH, size=2))

    def change(array):
        array[index] += 0.25
        return array

    return change


def dense_guest(framework, weight, bias):
    if framework != "jax":
        return as_model(dense(framework, weight, bias))
    import jax.numpy as jnp
    from flax import nnx

    class Dense(nnx.Module):
        def __init__(self):
            self.kernel, self.bias = nnx.Param(jnp.array(weight)), nnx.Param(jnp.array(bias))

        def __call__(self, x):
            return jnp.tanh(x @ self.kernel[...] + self.bias[...])

    return cg.wrap(Dense())


def edit_natively(framework, native, change):
    if framework == "numpy":
        change(native.params["weight"])
    elif framework == "torch":
        change(native[0].weight.data.numpy())
    elif framework == "tensorflow":
        native.kernel.assign(change(np.array(native.kernel.numpy())))
    elif framework == "mxnet":
        native.weight.data()[:] = change(native.weight.data().asnumpy())
    elif framework == "thinc":
        change(native.layers[0].get_param("W"))
    else:
        import jax.numpy as jnp

        native.kernel[...] = jnp.array(change(np.array(native.kernel[...])))


class Sequence:
    """Each method in `ACTIONS` does one thing to the embedded model and to its twin."""

    def __init__(self, host, guest, seed, folder):
        import torch

        self.guest, self.folder, self.rng = guest, folder, np.random.default_rng(seed)
        self.is_transposed = guest in ("tensorflow", "jax")
        values = dense_weights(WIDTH, WIDTH, seed)
        model = cg.chain(dense_guest(guest, *values), torch.nn.BatchNorm1d(WIDTH))
        (self.name,) = [name for name, array in model.get_params().items() if array.ndim == 2]
        self.twin = torch.nn.Sequential(dense("torch", *values), torch.nn.BatchNorm1d(WIDTH))
        self.take_over(USERS[host](cg.embed(model, host)))
        self.is_training = True
        self.host_files, self.checkpoints, self.originals = [], [], []

    def take_over(self, user):
        # The native object is fetched once, because asking the model for it would reconcile the two sides.
        self.user, self.model = user, user.layer.model
        self.native = self.model.layers[0].native

    def batch(self):
        return self.rng.normal(size=(ROWS, WIDTH)).astype("f")

    def twin_weight(self):
        weight = self.twin[0][0].weight.data.numpy()
        return weight.T if self.is_transposed else weight

    def new_edit(self):
        change = [swap_rows, flip_signs, move_one_element][self.rng.integers(3)](self.rng)
        change(self.twin_weight())
        return change

    def step(self):
        import torch

        X, dY = self.batch(), self.batch()
        self.user.step(X, dY, LR, self.is_training)
        self.twin.zero_grad()
        self.twin.train(self.is_training)(torch.tensor(X)).backward(torch.tensor(dY))
        for weight in self.twin.parameters():
            weight.data -= LR * weight.grad

    def edit_native(self):
        edit_natively(self.guest, self.native, self.new_edit())

    def edit_host(self):
        # Each side sees the other's edits by hand only at the next use, so a use comes before and after.
        self.predict()
        self.user.edit(self.name, self.new_edit())
        self.predict()

    def set_params(self):
        self.new_edit()
        self.model.set_params({self.name: self.twin_weight()})

    def save(self):
        self.user.save(self.folder, len(self.host_files))
        self.host_files.append(copy.deepcopy(self.twin.state_dict()))

    def load(self):
        if self.host_files:
            number = self.rng.integers(len(self.host_files))
            self.user.load(self.folder, number)
            self.twin.load_state_dict(self.host_files[number])

    def save_model(self):
        self.checkpoints.append((self.model.to_bytes(), copy.deepcopy(self.twin.state_dict())))

    def load_model(self):
        if self.checkpoints:
            data, state = self.checkpoints[self.rng.integers(len(self.checkpoints))]
            self.model.from_bytes(data)
            self.twin.load_state_dict(state)

    def copy(self):
        self.originals.append((self.user, self.twin))
        self.twin = copy.deepcopy(self.twin)
        self.take_over(self.user.copy())

    def change_mode(self):
        self.is_training = not self.is_training

    def predict(self):
        self.compare(self.user, self.twin)

    def compare(self, user, twin):
        import torch

        X = self.batch()
        expected = twin.eval()(torch.tensor(X)).detach().numpy()
        assert_allclose(user.predict(X), expected, atol=2e-4)
        assert_allclose(user.layer.model.predict(X), expected, atol=2e-4)

    def finish(self):
        for user, twin in [(self.user, self.twin), *self.originals]:
            self.compare(user, twin)
        assert_allclose(self.model.get_params()[self.name], self.twin_weight(), atol=2e-5)


ACTIONS = {
    "step": 5,
    "edit_native": 5,
    "edit_host": 2,
    "set_params": 2,
    "save": 2,
    "load": 2,
    "save_model": 1,
    "load_model": 1,
    "copy": 1,
    "change_mode": 2,
    "predict": 2,
}


def run_sequence(host, guest, seed, folder):
    sequence = Sequence(host, guest, seed, folder)
    pool = [name for name, count in ACTIONS.items() for _ in range(count)]
    done = []
    try:
        for name in sequence.rng.choice(pool, LENGTH):
            done.append(str(name))
            getattr(sequence, name)()
        sequence.finish()
    except Exception as error:
        error.add_note(f"after {done}")
        raise


def pairs(host_names):
    for host in host_names:
        for guest in GUESTS:
            modules = {host, guest, "torch", *(["flax"] if guest == "jax" else [])} - {"numpy"}
            if "mxnet" not in modules or not modules & {"thinc", "flax"}:  # no NumPy suits them together
                yield pytest.param(host, guest, marks=pytest.mark.needs(*modules), id=f"{guest}-in-{host}")


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(("host", "guest"), list(pairs(hosts.HOSTS)))
@pytest.mark.slow
def test_a_random_sequence_equals_the_same_in_torch(host, guest, seed, tmp_path):
    run_sequence(host, guest, seed, tmp_path)


@pytest.fixture
def torch_on_a_device(monkeypatch):
    """Export torch's CPU tensors as its GPU tensors are, so that the code for devices runs."""
    from crossgrad_torch._arrays import TorchDeviceArray

    def as_device_arrays(tensors):
        return [TorchDeviceArray(tensor.detach()) for tensor in tensors]

    monkeypatch.setattr(hooks_of(get_framework("torch")), "convert_outputs", as_device_arrays)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(("host", "guest"), list(pairs(["torch"])))
def test_it_does_on_the_device_path_too(host, guest, seed, tmp_path, torch_on_a_device):
    run_sequence(host, guest, seed, tmp_path)


@pytest.mark.needs("torch", "jax")
def test_steps_that_keep_a_weights_norm_all_count_on_the_device_path(torch_on_a_device):
    import torch

    values, X = dense_weights(512, 512, 0), np.random.default_rng(1).normal(size=(16, 512)).astype("f")
    guest = cg.wrap(lambda p, x: x @ p["weight"], framework="jax", params={"weight": values[0]})
    layer, twin = cg.embed(guest, "torch"), torch.tensor(values[0], requires_grad=True)
    X, targets = torch.tensor(X), torch.tensor(X[::-1].copy())
    # Behind a layer norm the gradient is at right angles to the weight, so a step hardly moves its norm.
    for run, weight in ((layer, layer.weight), (lambda x: x @ twin, twin)):
        optimizer = torch.optim.SGD([weight], 0.01)
        for _ in range(60):
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(torch.layer_norm(run(X), (512,)), targets).backward()
            optimizer.step()
    change = twin.detach().numpy() - values[0]
    assert_allclose(guest.get_params()["weight"] - values[0], change, atol=2e-3 * np.abs(change).max())
