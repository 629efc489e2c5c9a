"""Weights for the feature blocks, fitted by the leave-one-out likelihood of the class members.

With D_b the squared distances in block b, and Y the members' one-hot classes:

    K = exp(-sum_b w_b D_b)        A = (K + noise I)^-1
    mu_i = Y_i - (A Y)_i / A_ii    (Rasmussen and Williams 2006, equation 5.12)
    log p(Y | w, tau) = sum_i log softmax(tau mu_i)[y_i]

The fit is the maximum a posteriori, under normal priors on log w and log tau. The prior centres
w on each block's fraction of the columns.
"""

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

from bfal_core.arrays import Float32Array, Float64Array, IndexArray
from bfal_core.hyperparameters import Hyperparameters
from bfal_core.model.kernel import compute_squared_distances

MAX_FIT_ROWS = 300  # the fit is cubic in them
MIN_ROWS_PER_CLASS = 3
MAX_ITERATIONS = 12
PRIOR_LOG_TEMPERATURE = 2.0


def select_fit_rows(members_by_class: list[list[int]]) -> tuple[IndexArray, IndexArray]:
    """Return at most MAX_FIT_ROWS members, balanced over the classes, and their class indices."""
    testable_count = sum(len(members) > 1 for members in members_by_class)
    limit = max(MIN_ROWS_PER_CLASS, MAX_FIT_ROWS // max(testable_count, 1))
    rng = np.random.default_rng(0)
    samples = [
        rng.permutation(members)[:limit]
        for members in sorted(members_by_class, key=len, reverse=True)
    ]
    class_indices = np.repeat(np.arange(len(samples)), list(map(len, samples)))
    return np.concatenate(samples)[:MAX_FIT_ROWS], class_indices[:MAX_FIT_ROWS]


def fit_block_weights(
    blocks: list[Float32Array], class_indices: IndexArray, hyperparameters: Hyperparameters
) -> tuple[float, ...]:
    """Return one weight for each of the (m, width) `blocks` of unit vectors. They sum to 1."""
    distances = np.array([compute_squared_distances(block, block) for block in blocks], float)
    widths = np.array([block.shape[1] for block in blocks])
    prior_mean = np.append(np.log(widths / widths.sum()), PRIOR_LOG_TEMPERATURE)
    prior_std = hyperparameters.block_weight_prior_std

    def compute_objective(parameters: Float64Array) -> tuple[float, Float64Array]:
        loss, gradient = compute_leave_one_out_loss(
            parameters, distances, class_indices, hyperparameters.noise_variance
        )
        z_scores = (parameters - prior_mean) / prior_std
        return loss + z_scores @ z_scores / 2, gradient + z_scores / prior_std

    options = {"maxiter": MAX_ITERATIONS}
    result = minimize(compute_objective, prior_mean, jac=True, method="L-BFGS-B", options=options)
    weights = np.exp(result.x[:-1])
    return tuple((weights / weights.sum()).round(6).tolist())


def compute_leave_one_out_loss(
    parameters: Float64Array, distances: Float64Array, class_indices: IndexArray, noise: float
) -> tuple[float, Float64Array]:
    """Return -log p(Y | w, tau) and its gradient.

    Args:
        parameters: (blocks + 1,) log w, then log tau.
        distances: (blocks, m, m) squared distances.
        class_indices: (m,) the class of each row. A row that is alone in its class has no term.
        noise: the variance of an observation.
    """
    weights = np.exp(parameters[:-1])
    temperature = np.exp(parameters[-1])
    targets = np.eye(class_indices.max() + 1)[class_indices]
    has_term = np.bincount(class_indices)[class_indices, None] > 1

    kernel = np.exp(-np.tensordot(weights, distances, 1))
    inverse = np.linalg.inv(kernel + noise * np.eye(len(kernel)))
    alpha = inverse @ targets
    diagonal = inverse.diagonal()[:, None]
    mean = targets - alpha / diagonal
    log_probabilities = log_softmax(temperature * mean, axis=1)
    loss = -(log_probabilities * targets * has_term).sum()

    # The chain rule through mu and A, with dA = -A dK A.
    mean_gradient = temperature * (np.exp(log_probabilities) - targets) * has_term
    diagonal_gradient = (mean_gradient * alpha / diagonal**2).sum(axis=1)
    kernel_gradient = alpha @ (inverse @ (mean_gradient / diagonal)).T
    kernel_gradient -= (inverse * diagonal_gradient) @ inverse
    weight_gradient = -weights * np.tensordot(distances, kernel_gradient * kernel, 2)
    return float(loss), np.append(weight_gradient, (mean_gradient * mean).sum())
