"""Fit a Gaussian whose covariance is a Kronecker product, with the same code in any framework.

    python examples/kronecker_gaussian.py torch tensorflow mxnet jax

Each sample is a 2 x 3 matrix. Its stacked columns have the covariance kron(V, U), where U relates
the rows and V the columns.
"""

import math
import sys

import numpy as np

import crossgrad as cg

ROWS, COLUMNS = 2, 3
LOG_2PI = math.log(2 * math.pi)
MEAN = np.array([[1.0, -0.5, 0.0], [0.5, 2.0, -1.0]])
U = np.array([[1.0, 0.5], [0.5, 1.5]])
V = np.array([[1.2, -0.4, 0.2], [-0.4, 0.9, 0.3], [0.2, 0.3, 1.0]])


def draw_samples(n=2000):
    noise = np.random.default_rng(0).normal(size=(n, ROWS, COLUMNS))
    return MEAN + np.linalg.cholesky(U) @ noise @ np.linalg.cholesky(V).T


def positive_definite(ops, entries):
    """Turn free numbers into a covariance, through a Cholesky factor with a positive diagonal."""
    factor = ops.fill_triangular(entries)
    factor = ops.set_diag(factor, ops.exp(ops.diagonal(factor)))
    return ops.matmul(factor, factor, transpose_b=True)


def covariance(ops, params):
    return ops.kron(positive_definite(ops, params["columns"]), positive_definite(ops, params["rows"]))


def loss(params, samples):
    """Return the mean negative log-likelihood."""
    ops = cg.get_ops(samples)
    sigma = covariance(ops, params)
    errors = ops.vec(samples - params["mean"])
    scatter = ops.matmul(errors, errors, transpose_a=True) / ops.shape(samples)[0]
    return (ops.logdet(sigma) + ops.trace(ops.solve(sigma, scatter)) + ROWS * COLUMNS * LOG_2PI) / 2


def fit(framework, steps=150, learning_rate=0.1):
    """Return the last loss, the fitted parameters and the covariance that they stand for."""
    with cg.use_ops(framework) as ops:
        samples = ops.asarray(draw_samples(), ops.floatx)
        params = {
            "mean": ops.variable(ops.zeros((ROWS, COLUMNS))),
            "rows": ops.variable(ops.zeros(ROWS * (ROWS + 1) // 2)),
            "columns": ops.variable(ops.zeros(COLUMNS * (COLUMNS + 1) // 2)),
        }

        @ops.function
        def step(samples):
            value, grads = ops.value_and_grad(loss)(params, samples)
            for name, variable in params.items():
                ops.assign(variable, variable - learning_rate * grads[name])
            return value

        for _ in range(steps):
            value = step(samples)
        fitted = {name: ops.to_numpy(variable) for name, variable in params.items()}
        return float(ops.to_numpy(value)), fitted, ops.to_numpy(covariance(ops, params))


def main(frameworks):
    for framework in frameworks:
        value, params, sigma = fit(framework)
        print(
            f"{framework:10}  loss {value:.4f}  "
            f"largest error in the mean {abs(params['mean'] - MEAN).max():.4f}, "
            f"in the covariance {abs(sigma - np.kron(V, U)).max():.4f}"
        )


if __name__ == "__main__":
    main(sys.argv[1:] or ["torch"])
