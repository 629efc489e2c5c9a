"""The tuned numbers of the default strategy. docs/how-it-works.md has the equations."""

import math
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, NamedTuple


class CalibratorWeights(NamedTuple):
    """One value for each feature of a calibrator."""

    # Features of a known class.
    score: float = 0
    log_score: float = 0
    centroid_similarity: float = 0
    class_size: float = 0
    shared_border: float = 0
    # Features of a new class.
    intercept: float = 0
    variance: float = 0
    sparsity: float = 0
    outlier_score: float = 0
    evidence_count: float = 0
    class_count: float = 0
    member_count: float = 0
    group_size: float = 0
    merge_rate: float = 0
    # The log odds that an answer is correct.
    vote: float = 4.3


# `benchmarks.fit_priors` fits these to answers. They overrate new classes compared with a fit to
# the true classes, and so find the classes that are hidden within others sooner.
IMAGE_PRIOR = CalibratorWeights(
    score=2.8,
    log_score=1.2,
    centroid_similarity=0.8,
    class_size=-0.35,
    intercept=3.2,
    variance=1.8,
    sparsity=-0.8,
    outlier_score=2.5,
    evidence_count=-0.25,
    class_count=0.3,
)
GROUP_PRIOR = CalibratorWeights(
    log_score=1.4,
    centroid_similarity=0.3,
    class_size=-0.8,
    shared_border=1.7,
    intercept=3.6,
    variance=5.0,
    outlier_score=1.0,
    class_count=0.3,
    member_count=1.5,
    group_size=0.8,
    merge_rate=-0.8,
)


def _declare_field(default: float, low: float = 0, high: float = math.inf) -> Any:
    """Return a dataclass field whose value must lie in [low, high]."""
    return field(default=default, metadata={"range": (low, high)})


@dataclass(frozen=True, kw_only=True)
class Hyperparameters:
    """Hyperparameters of the strategy `voi`. A value out of range raises a ValueError."""

    # Inducing points
    max_inducing_points: int = _declare_field(5000, 2, 30_000)
    outlier_fraction: float = _declare_field(0.2, 0, 0.9)  # of them are outliers
    kriging_nugget: float = _declare_field(0.05, 1e-4)
    near_duplicate_ratio: float = _declare_field(0.06, 0, 1)  # of the last neighbour's distance
    min_burst_fraction: float = _declare_field(0.25, 0, 1)  # of near duplicates, to drop them

    # Gaussian process
    graph_kernel_weight: float = _declare_field(0.6, 0, 1)
    laplacian_regularization: float = _declare_field(0.008, 1e-3)
    perplexity: float = _declare_field(8.0, 1)
    noise_variance: float = _declare_field(0.03, 1e-3)
    label_noise_variance: float = _declare_field(0.5)  # added for an imported label

    # Metric learning
    neighbour_shrinkage: float = _declare_field(0.5)
    class_shrinkage: float = _declare_field(0.15)
    neighbour_smoothing: float = _declare_field(0.7)
    block_weight_prior_std: float = _declare_field(1.0, 1e-3)
    first_refit: int = _declare_field(32, 1)  # answers and labels
    refit_growth: float = _declare_field(2.5, 1.1)

    # Initial clusters
    cluster_gap_ratio: float = _declare_field(1.8, 1)
    min_modularity_gain: float = _declare_field(0.02)
    min_component_cut: float = _declare_field(0.12)
    max_conductance: float = _declare_field(0.08, 0, 1)

    # Calibrator
    image_prior: CalibratorWeights = IMAGE_PRIOR
    group_prior: CalibratorWeights = GROUP_PRIOR
    weight_prior_std: float = _declare_field(0.4, 1e-6)
    intercept_prior_std: float = _declare_field(1.0, 1e-6)

    # Soft evidence
    min_soft_label_probability: float = _declare_field(0.6)
    duplicate_evidence_weight: float = _declare_field(0.7)

    # Annotators and imported labels
    answer_error_rate: float = _declare_field(0.015, 1e-4, 0.4)
    label_error_rate: float = _declare_field(0.03, 1e-4, 0.4)

    # Provisional classes
    min_new_class_probability: float = _declare_field(0.3, 0, 1)
    min_class_odds: float = _declare_field(0.15)  # of being no duplicate, to appear in the labels

    # Value of a question
    min_score_change: float = _declare_field(0.05, 1e-12)
    min_uncertainty: float = _declare_field(0.2, 1e-3, 1)
    merge_discount: float = _declare_field(0.75, 0, 1)
    merge_value: float = _declare_field(2.0)  # errors that one class less to name is worth
    max_false_merge_cost: float = _declare_field(8.0)  # in errors
    min_discovery_rate: float = _declare_field(0.4, 1e-6, 1)  # for a new class's full gain
    macro_recall_weight: float = _declare_field(0.05)
    min_recheck_value: float = _declare_field(0.03)
    footprint_threshold: float = _declare_field(0.1)
    min_tile_rate: float = _declare_field(0.5)  # of the page's value per second

    # Probes and the accuracy estimate
    probe_fraction: float = _declare_field(0.08, 0, 1)
    unrelated_merge_rate: float = _declare_field(0.08, 1e-3, 0.5)  # the hypothesis that is tested
    logit_bias_std: float = _declare_field(0.55, 1e-3)
    warmup_answers: float = _declare_field(52.0, 1e-3)
    duplicate_weight: float = _declare_field(8.0)

    def __post_init__(self) -> None:
        for spec in fields(self):
            if "range" not in spec.metadata:
                continue
            value = getattr(self, spec.name)
            low, high = spec.metadata["range"]
            is_integer = isinstance(spec.default, int)
            has_type = isinstance(value, Integral if is_integer else Real)
            if not (has_type and low <= value <= high and math.isfinite(value)):
                kind = "an integer" if is_integer else "a finite number"
                raise ValueError(f"{spec.name} must be {kind} in [{low}, {high}], got {value!r}")
        for name in ("image_prior", "group_prior"):
            prior = getattr(self, name)
            if not isinstance(prior, CalibratorWeights) or not all(map(math.isfinite, prior)):
                raise ValueError(f"{name} must be finite CalibratorWeights, got {prior!r}")
