"""Models with branches as guests, as sources of translations, and under the checks."""

import operator

import numpy as np
import pytest
from support import hosts
from support.networks import as_model, dense, dense_weights, needing
from support.porting import assert_clean, assert_trains_alone_like
from support.translation import assert_same, hosts_but, run_in_host
from support.trees import Tree

import crossgrad as cg
from crossgrad.embedding import Spec
from crossgrad.embedding._shapes import find_signature
from crossgrad.plugin import ONE_ARRAY


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype("f")


def linear(n_in, n_out, seed):
    weight, bias = dense_weights(n_in, n_out, seed)
    model = cg.Linear(n_out, n_in=n_in)
    model.set_params({"weight": weight.T, "bias": bias})
    return model


def all_four(framework="torch"):
    """Return a model with every combinator, from width 4 to width 4. It uses one layer twice."""
    shared, wide = (as_model(dense(framework, *dense_weights(4, n_out, n_out))) for n_out in (4, 3))
    narrow, product = linear(4, 1, 0), cg.wrap(operator.mul, framework="torch")
    towers = cg.parallel(cg.concatenate(wide, narrow), shared)
    return cg.chain(cg.branch(cg.residual(shared), cg.Relu()), towers, product)


def in_torch_alone():
    """Return what `all_four` does as one torch module."""
    import torch

    class Twin(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.shared, self.wide = (dense("torch", *dense_weights(4, n_out, n_out)) for n_out in (4, 3))
            self.narrow = dense("torch", *dense_weights(4, 1, 0))[0]

        def forward(self, x):
            hidden = x + self.shared(x)
            return torch.cat([self.wide(hidden), self.narrow(hidden)], -1) * self.shared(x.relu())

    return Twin()


@pytest.mark.needs("torch")
@pytest.mark.parametrize("host", list(map(needing, hosts.HOSTS)))
def test_a_host_trains_a_tree_as_torch_alone_does(host):
    """The sums and joins are in the host's own framework, where its tracing could get hold of them."""
    before, after = dense_weights(3, 4, 7), dense_weights(4, 2, 8)
    batches = [(normal(5, 3) + step, normal(5, 2)) for step in range(3)]
    model, twin = all_four(host), in_torch_alone()
    losses, outer, _ = hosts.train(host, model, before, after, batches, lr=0.2)
    expected_losses, expected_outer = hosts._train_torch(twin, before, after, batches, 0.2, calls=1)
    np.testing.assert_allclose(losses, expected_losses, atol=1e-5)
    for found, expected in zip(outer, expected_outer, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)
    np.testing.assert_allclose(model.predict(normal(5, 4)), cg.wrap(twin).predict(normal(5, 4)), atol=1e-5)


@pytest.mark.needs("torch")
@pytest.mark.parametrize("host", list(map(needing, hosts.HOSTS)))
def test_an_embedded_parallel_takes_several_arguments(host):
    model = cg.parallel(linear(4, 2, 0), cg.residual(dense("torch", *dense_weights(3, 3, 1))))
    X = normal(5, 4), normal(2, 3)
    for found, expected in zip(hosts.predict(host, cg.embed(model, host), *X), model.predict(X), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.needs("torch")
@pytest.mark.parametrize(("batch", "twice"), [(5, 10), (None, None)])
def test_output_shapes_are_traced_through_branches(batch, twice):
    import torch

    def on_fake_tensors_only(x):
        assert type(x) is not torch.Tensor
        return x.double()

    wide = cg.wrap(on_fake_tensors_only, framework="torch")
    model = cg.branch(cg.concatenate(all_four(), wide), cg.concatenate(wide, cg.Relu(), axis=0))
    signature = find_signature(model, [Spec((batch, 4), np.dtype("f"))], ONE_ARRAY, train=False)
    expected = Spec((batch, 8), np.dtype("d")), Spec((twice, 4), np.dtype("d"))
    assert signature.structure.unflatten(signature.outputs) == expected


@pytest.mark.needs("jax")
def test_a_tracing_host_hears_of_shapes_that_cannot_be_added():
    with pytest.raises(cg.ShapeError, match=r"residual failed: .*must be equal"):
        hosts.predict("jax", cg.embed(cg.residual(linear(4, 1, 0)), "jax"), normal(5, 4))


@pytest.mark.needs("torch")
@pytest.mark.parametrize("host", hosts_but())
def test_a_tree_is_translated_as_one_graph(host):
    model = cg.branch(cg.concatenate(all_four(), cg.Relu(), axis=0), cg.Relu())
    assert_same(cg.translate(model, host, normal(3, 4), train=False), host, model, normal(7, 4))


@pytest.mark.needs("torch", "jax", "crossgrad_torch")
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_a_random_tree_is_translated(seed):
    tree = Tree(seed, ("torch", "jax"), depth=2)
    translated = cg.translate(tree.model, "torch", tree.inputs(3), train=False)
    assert_same(translated, "torch", tree.model, tree.inputs(5))


@pytest.mark.needs("torch", "crossgrad_torch")
class TestTranslationIntoTorch:
    def test_towers_may_get_batches_of_different_sizes(self):
        model = cg.parallel(linear(4, 2, 0), linear(3, 2, 1))
        translated = cg.translate(model, "torch", (normal(3, 4), normal(3, 3)), train=False)
        assert_same(translated, "torch", model, (normal(2, 4), normal(5, 3)))

    def test_a_sum_that_the_source_refuses_is_not_broadcast(self):
        swap = cg.wrap(lambda a, b: (b, a), framework="torch")
        translated = cg.translate(cg.residual(swap), "torch", (normal(3, 4),) * 2, train=False)
        with pytest.raises(cg.CrossgradError):
            run_in_host(translated, "torch", (normal(1, 4), normal(5, 4)))

    def test_a_narrow_tower_does_not_round_the_others_input(self):
        import torch

        model = cg.parallel(torch.nn.Linear(4, 2).half(), cg.residual(linear(4, 4, 0)))
        X = normal(3, 4), normal(3, 4) + 1
        outputs, *_ = run_in_host(cg.translate(model, "torch", X, train=False), "torch", X)
        np.testing.assert_allclose(outputs[1], model.predict(X)[1], atol=1e-6)

    def test_every_branchs_cause_is_listed(self):
        sine = cg.wrap(np.sin, framework="numpy")
        with pytest.raises(cg.TranslationError) as caught:
            cg.translate(cg.concatenate(cg.residual(sine), sine), "torch", normal(3, 4))
        assert [cause.split(" (")[0] for cause in caught.value.causes] == ["layer 0.0", "layer 1"]

    @pytest.mark.needs("ruff")
    @pytest.mark.slow
    def test_a_tree_is_ported(self, tmp_path):
        model = all_four()
        cg.port(model, "torch", tmp_path / "ported", normal(3, 4))
        assert_trains_alone_like(model, "torch", tmp_path / "ported", normal(6, 4))
        assert_clean(tmp_path / "ported")


def narrow_layer(model):
    return model.layers[1].layers[0].layers[1]


def scaling_gradient(model, pair, is_train):
    return pair[1], lambda dY: 1.1 * dY


@pytest.mark.needs("torch")
class TestChecks:
    def test_a_wrong_gradient_is_found_in_its_branch(self):
        model = all_four()
        assert cg.check_gradients(model, normal(5, 4)).ok
        narrow_layer(model).convert_outputs = scaling_gradient
        report = cg.check_gradients(model, normal(5, 4))
        assert report.summary == "Wrong gradients in layer 1.0.1 ('Linear', numpy):"

    def test_a_tree_is_compared_with_one_module(self):
        model = all_four()
        assert cg.compare(model, in_torch_alone(), normal(5, 4)).ok
        narrow_layer(model).set_params({"bias": [1.0]})
        assert not cg.compare(model, in_torch_alone(), normal(5, 4)).ok

    @pytest.mark.parametrize("fault", ["outputs differ", "gradients differ"])
    def test_two_trees_part_at_a_layer_within_a_branch(self, fault):
        a, model = all_four(), all_four()
        if fault == "outputs differ":
            narrow_layer(model).set_params({"bias": [1.0]})
        else:
            narrow_layer(model).convert_outputs = scaling_gradient
        summary = cg.compare(a, model, normal(5, 4)).summary
        assert fault in summary
        assert "a's layer 1.0.1 ('Linear', numpy) and b's layer 1.0.1" in summary

    def test_trees_that_combine_differently_part_at_the_combinator(self):
        a, b = (cg.chain(cg.Relu(), cg.concatenate(cg.Relu(), cg.Relu(), axis=axis)) for axis in (0, 1))
        assert "a's layer 1 (concatenate) and b's layer 1 (concat" in cg.compare(a, b, normal(5, 4)).summary
