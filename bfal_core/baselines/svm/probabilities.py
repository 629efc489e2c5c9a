"""From the SVMs' outputs to class probabilities: Platt's sigmoid, then pairwise coupling."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_expit

from bfal_core.arrays import Float32Array
from bfal_core.baselines.svm.kernels import Kernel
from bfal_core.baselines.svm.one_vs_one import Members, OneVsOneSvm

FOLD_COUNT = 3
PRIOR_SLOPE = 4.0  # the prior's mode, which is the result until a class has two members


def fit_slope(pool: Float32Array, classes: Sequence[Members], kernel: Kernel) -> float:
    """Fit the slope of Platt's sigmoid to cross-validated outputs, with a log-normal prior.

    All pairs share it. A sigmoid for each pair, fitted to its two or three points as LIBSVM does,
    often has the wrong sign.
    """
    outputs = [np.zeros(0, np.float32)]
    for fold in range(FOLD_COUNT if len(classes) > 1 else 0):
        # A class's first member is never held out, so that no class goes missing.
        test_classes = [members[1 + fold :: FOLD_COUNT] for members in classes]
        if not any(test_classes):
            break
        training_classes = [
            tuple(row for row in members if row not in test_rows)
            for members, test_rows in zip(classes, test_classes, strict=True)
        ]
        svm = OneVsOneSvm(pool, training_classes, kernel)
        remaining_labels = np.repeat(np.arange(len(classes)), [len(rows) for rows in test_classes])
        for decisions in svm.iter_decision_chunks(
            pool[[row for rows in test_classes for row in rows]]
        ):
            labels, remaining_labels = np.split(remaining_labels, [decisions.shape[2]])
            own_decisions = decisions[labels, :, np.arange(len(labels))]
            outputs.append(own_decisions[np.arange(len(classes)) != labels[:, None]])
    held_out = np.concatenate(outputs).astype(np.float64)

    def compute_loss(log_slope: float) -> float:
        prior = 2 * (log_slope - np.log(PRIOR_SLOPE)) ** 2
        return float(prior - log_expit(np.exp(log_slope) * held_out).sum())

    return float(np.exp(minimize_scalar(compute_loss, bounds=(-2, 3), options={"xatol": 0.01}).x))


def compute_pairwise_odds(decisions: Float32Array, slope: float) -> Float32Array:
    """Convert each output f of class i against j to p_j / p_i = exp(-slope * f)."""
    exponents = decisions * np.float32(-slope)
    return np.asarray(np.exp(exponents.clip(-25, 25, out=exponents), out=exponents))


def couple_odds(summed_odds: Float32Array) -> Float32Array:
    """Compute probabilities along the last axis, from 1 / p_i = the sum of p_j / p_i over all j.

    This is Price's rule, which needs no system of equations for each image.
    """
    unnormalized = 1 / summed_odds
    return np.asarray(unnormalized / unnormalized.sum(axis=-1, keepdims=True))


def compute_class_probabilities(decisions: Float32Array, slope: float) -> Float32Array:
    """Convert (k, k, m) decision values to (m, k) class probabilities."""
    return couple_odds(compute_pairwise_odds(decisions, slope).sum(axis=1).T)
