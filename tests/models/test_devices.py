"""Device arrays and moves: what a CPU can show, then what is meant for a GPU."""

import itertools

import numpy as np
import pytest
from support.devices import place, where

import crossgrad as cg
from crossgrad._kernel.arrays import numpy_dtype, private_copy
from crossgrad._kernel.convert import admit, to_numpy
from crossgrad._kernel.discovery import get_framework
from crossgrad._kernel.loading import hooks_of
from crossgrad._training.moving import move_layer
from crossgrad._training.rebuilding import native_optimizer_state
from crossgrad.plugin import Plugin

ON_GPU = ("torch", "tensorflow", "jax", "cupy")


def needing(*frameworks, more=()):
    return pytest.param(*frameworks, marks=pytest.mark.needs(*frameworks, *more))


def sample(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def stage(framework, n_in, n_out):
    if framework in ("numpy", "cupy"):
        return cg.chain(cg.Linear(n_out, n_in=n_in), cg.Relu())
    return cg.chain(hooks_of(get_framework(framework)).demo_stage(n_in, n_out))


def train(model, X, between=lambda step: None):
    """Take three steps of two batches each, calling `between` while gradients are pending."""
    optimizer = cg.Adam(0.01, eps=1e-3, max_grad_norm=0.5, averages=True)
    for step in range(3):
        for _ in range(2):
            Y, backprop = model.begin_update(X)
            backprop(Y)
        between(step)
        model.finish_update(optimizer)
    with model.use_params(optimizer.averages):
        averages = {f"average {name}": value for name, value in model.get_params().items()}
    return model.get_params() | averages


def assert_close(found, expected):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, atol=1e-4, err_msg=name)


@pytest.mark.parametrize(
    "framework", ["numpy", *map(needing, ("torch", "tensorflow", "jax", "mxnet", "thinc"))]
)
def test_a_move_keeps_gradients_and_optimizer_state(framework):
    model = stage(framework, 4, 3)
    expected = train(model.copy(), sample(5, 4))

    def move(step):  # `to_cpu` would return at once
        for _, layer in model._layer_set:
            move_layer(layer, "cpu", native_optimizer_state(layer))

    assert_close(train(model, sample(5, 4), move), expected)


@pytest.mark.needs("torch")
class TestTorchDeviceArray:
    """The class takes any tensor, so a host tensor runs all of it that is not about streams."""

    @staticmethod
    def portable(tensor):
        from crossgrad_torch._arrays import TorchDeviceArray

        return TorchDeviceArray(tensor)

    def test_it_lends_only_the_layouts_that_a_framework_takes(self):
        import torch

        plugins = [
            Plugin(module="any", hooks=(), **options)
            for options in ({}, {"strided": False}, {"alignment": 64})
        ]
        base = torch.zeros(6, 4)
        for tensor, expected in (
            (base, [True, True, True]),
            (base.T, [True, False, True]),
            (base[1:], [True, True, False]),
            (base[0].expand(6, 4), [False, False, False]),
            (torch.zeros(1, 4).T, [True, False, True]),  # torch calls this contiguous
        ):
            array = self.portable(tensor)
            assert [array.can_lend(plugin) for plugin in plugins] == expected
            assert all(private_copy(array, array.dtype, plugin).can_lend(plugin) for plugin in plugins)

    def test_a_copy_made_in_inference_mode_can_enter_a_graph(self):
        import torch

        with torch.inference_mode():
            (copy,) = admit([self.portable(torch.ones(3))], get_framework("torch"), None, private=True)
        (copy.requires_grad_() ** 2).sum().backward()
        assert copy.grad.tolist() == [2, 2, 2]

    @pytest.mark.parametrize("framework", ["numpy", *map(needing, ("tensorflow", "jax", "mxnet"))])
    def test_a_framework_without_cuda_takes_it_to_the_cpu(self, framework):
        import torch

        array = self.portable(torch.tensor(sample(4, 6)).T)
        (result,) = admit([array], get_framework(framework), "cpu", private=True)
        np.testing.assert_array_equal(to_numpy(result), sample(4, 6).T)

    @pytest.mark.parametrize("framework", list(map(needing, ("tensorflow", "jax", "mxnet"))))
    def test_a_device_out_of_reach_is_refused_by_name(self, framework):
        import torch

        with pytest.raises(cg.ConversionError, match=r"is on meta, and \w+ has only cpu"):
            admit(
                [self.portable(torch.empty(3, device="meta"))], get_framework(framework), None, private=False
            )

    @pytest.mark.needs("jax")
    @pytest.mark.parametrize("dtype", ["float32", "bfloat16", "bool"])
    @pytest.mark.parametrize("for_model", [False, True])
    def test_jax_borrows_it_for_a_caller_and_copies_it_for_a_model(self, dtype, for_model):
        values = sample(6, 4).clip(0).astype(numpy_dtype(dtype))
        tensor = cg.convert(values, "torch").clone()
        (result,) = admit(
            [self.portable(tensor)], get_framework("jax"), None, private=False, for_model=for_model
        )
        np.testing.assert_array_equal(to_numpy(result), values)
        assert (result.unsafe_buffer_pointer() != tensor.data_ptr()) == for_model


@pytest.mark.needs("tensorflow")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "bool", "int32", "complex64"])
def test_tensorflows_private_copy_is_a_new_buffer(dtype):
    from crossgrad_tensorflow._arrays import TensorFlowDeviceArray

    values = sample(6, 4).clip(0).astype(numpy_dtype(dtype))
    tensor = cg.convert(values, "tensorflow")
    copy = TensorFlowDeviceArray(tensor).astype(values.dtype)
    np.testing.assert_array_equal(copy, values)
    assert not np.shares_memory(copy, to_numpy(tensor))


def last_gpu(gpu, framework):
    """With several GPUs, this one is not the current one."""
    return gpu if gpu == "cpu" else max(gpu, *hooks_of(get_framework(framework)).list_devices())


@pytest.mark.parametrize(("source", "target"), [needing(*pair) for pair in itertools.permutations(ON_GPU, 2)])
class TestCrossingOnGpu:
    @pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "bool", "uint8"])
    @pytest.mark.parametrize("shape", [(6, 4), (4, 1), (), (0, 3)])
    def test_an_array_stays_on_its_gpu(self, gpu, source, target, dtype, shape):
        values = np.asarray(np.random.default_rng(0).integers(0, 3, shape)).astype(numpy_dtype(dtype))
        device = last_gpu(gpu, source)
        result = cg.convert(place(values, source, device), target)
        assert where(result) == device
        assert to_numpy(result).dtype == values.dtype
        np.testing.assert_array_equal(to_numpy(result), values)

    @pytest.mark.parametrize(
        "second", ["first", *(pytest.param(each, marks=pytest.mark.gpu) for each in ("last", "cpu"))]
    )
    def test_a_chain_trains_as_on_the_cpu(self, gpu, source, target, second):
        model = cg.chain(stage(source, 4, 8), stage(target, 8, 3))
        expected = train(model.copy(), sample(5, 4))
        devices = {"first": gpu, "last": last_gpu(gpu, target), "cpu": "cpu"}
        model.to_device(gpu).layers[-1].to_device(devices[second])
        X = place(sample(5, 4), source, gpu)
        assert_close(train(model, X), expected)
        assert where(model.predict(X)) == gpu


@pytest.mark.parametrize("framework", list(map(needing, (*ON_GPU, "thinc"))))
def test_state_follows_the_weights_from_device_to_device(gpu, framework):
    model = stage(framework, 4, 3)
    expected, route = train(model.copy(), sample(5, 4)), (gpu, last_gpu(gpu, framework), "cpu")
    assert_close(train(model, sample(5, 4), lambda step: model.to_device(route[step])), expected)


@pytest.mark.needs("torch")
def test_layers_that_share_a_module_both_move_their_gradients(gpu):
    import torch

    module = torch.nn.Linear(4, 4)
    model = cg.chain(cg.wrap(module), cg.wrap(module))
    expected = train(model.copy(), sample(5, 4))
    assert_close(train(model, sample(5, 4), lambda step: model.to_device(gpu)), expected)
