"""Random trees of combinators, each beside the same function in torch alone."""

import numpy as np

import crossgrad as cg
from support.networks import as_model, dense, dense_weights


def leaves(value):
    return [leaf for entry in value for leaf in leaves(entry)] if isinstance(value, tuple) else [value]


def nested(function, value, *others):
    """Apply a function to what is not a tuple in some values that are nested alike."""
    if not isinstance(value, tuple):
        return function(value, *others)
    return tuple(nested(function, *entries) for entries in zip(value, *others, strict=True))


def side_by_side(*arrays):
    import torch

    return torch.cat(leaves(arrays), -1)


class Tree:
    """A random model. A width is an integer, or a tuple of widths for a tuple of arrays.

    Attributes:
        model: The model. Some of its dense layers run more than once.
        twin: The same function of torch tensors.
        n_in: The input's width.
        twins: For each dense layer's model, its framework and its torch module.
        uses: How often dense layers run.
        kinds: The combinators in it.
    """

    def __init__(self, seed, frameworks, depth=3, make_dense=dense):
        self.rng = np.random.default_rng(seed)
        self.frameworks, self.make_dense = frameworks, make_dense
        self.twins, self.kinds, self.uses, self._by_widths = {}, set(), 0, {}
        self.n_in = (self._width(), self._width()) if self.rng.integers(2) else self._width()
        self.model, self.twin, _ = self._combination(self.n_in, depth)

    def inputs(self, batch):
        return nested(lambda width: self.rng.normal(size=(batch, width)).astype("f"), self.n_in)

    def twin_weights(self):
        """Return, by the model's names, each weight of the twin and whether the model holds it transposed."""
        found = {}

        def visit(model, prefix):
            for index, part in enumerate(model.layers if model not in self.twins else ()):
                visit(part, f"{prefix}{index}.")
            if model in self.twins:
                framework, module = self.twins[model]
                for name, value in model.get_params().items():
                    weight = module[0].weight if value.ndim == 2 else module[0].bias
                    found.setdefault(weight, (prefix + name, framework in ("tensorflow", "jax")))

        visit(self.model, "")
        return {name: (weight, is_transposed) for weight, (name, is_transposed) in found.items()}

    # Each of these returns a model, its twin and the width of their output.

    def _width(self):
        return int(self.rng.integers(2, 4))

    def _any(self, n_in, depth):
        if depth == 0 or self.rng.random() < 0.25:
            return self._leading_to(n_in, self._width())
        return self._combination(n_in, depth)

    def _combination(self, n_in, depth):
        kinds = ["chain", "residual", "branch", "concatenate", *["parallel"] * 3 * isinstance(n_in, tuple)]
        kind, count = str(self.rng.choice(kinds)), int(self.rng.integers(1, 4))
        self.kinds.add(kind)
        if kind == "chain":
            parts = [self._any(n_in, depth - 1)]
            for _ in range(count - 1):
                parts.append(self._any(parts[-1][2], depth - 1))
            return self._chain(*parts)
        if kind == "residual":
            model, twin, _ = self._ending_in(self._any(n_in, depth - 1), n_in)
            return cg.residual(model), lambda X: nested(lambda x, y: x + y, X, twin(X)), n_in
        if kind == "parallel":
            models, twins, widths = zip(*[self._any(width, depth - 1) for width in n_in], strict=True)
            return cg.parallel(*models), lambda X: tuple(f(x) for f, x in zip(twins, X, strict=True)), widths
        parts = [self._any(n_in, depth - 1) for _ in range(count)]
        if kind == "branch":
            return self._branch(parts)
        models, twins, widths = zip(*map(self._as_one_array, parts), strict=True)
        model = cg.concatenate(*models, axis=self.rng.choice([-1, 1]))
        return model, lambda X: side_by_side(*[f(X) for f in twins]), sum(widths)

    def _branch(self, parts):
        models, twins, widths = zip(*parts, strict=True)
        return cg.branch(*models), lambda X: tuple(f(X) for f in twins), widths

    def _chain(self, *parts):
        def twin(X):
            for _, function, _ in parts:
                X = function(X)
            return X

        return cg.chain(*[model for model, _, _ in parts]), twin, parts[-1][2]

    def _as_one_array(self, part):
        return self._ending_in(part, self._width()) if isinstance(part[2], tuple) else part

    def _ending_in(self, part, n_out):
        return part if part[2] == n_out else self._chain(part, self._leading_to(part[2], n_out))

    def _leading_to(self, n_in, n_out):
        if isinstance(n_out, tuple):
            return self._branch([self._leading_to(n_in, width) for width in n_out])
        if isinstance(n_in, tuple):
            total = sum(leaves(n_in))
            merge = cg.wrap(side_by_side, framework="torch"), side_by_side, total
            return self._chain(merge, self._leading_to(total, n_out))
        if (n_in, n_out) not in self._by_widths or self.rng.random() < 0.6:
            framework = str(self.rng.choice(self.frameworks))
            weights = dense_weights(n_in, n_out, self.rng.integers(2**31))
            model = self._by_widths[n_in, n_out] = as_model(self.make_dense(framework, *weights))
            self.twins[model] = framework, dense("torch", *weights)
        model = self._by_widths[n_in, n_out]
        self.uses += 1
        return model, self.twins[model][1], n_out
