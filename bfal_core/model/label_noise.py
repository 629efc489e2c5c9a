"""Imported labels as noisy evidence: each source's error rate, and each label's chance of error."""

from collections import defaultdict

import numpy as np

from bfal_core.arrays import Float32Array, split_into_chunks
from bfal_core.log import LabelErrors
from bfal_core.model.assignments import Assignments
from bfal_core.model.leave_one_out import predict_leave_one_out
from bfal_core.model.model import Model

MAX_LABELS_PER_SOURCE = 2000
PRIOR_PSEUDOCOUNT = 20
EM_ITERATIONS = 30
MIN_LOG_RATE_CHANGE = 0.15  # a smaller change is not worth a log entry


def compute_error_probabilities(
    model: Model, assignments: Assignments, members: list[int]
) -> Float32Array:
    """Return the leave-one-out probability that each of `members` is not of its class."""
    errors = np.zeros(len(members), np.float32)
    for chunk in split_into_chunks(len(members), 512):
        predictions = predict_leave_one_out(model, assignments, members[chunk], "row")
        columns = np.array(predictions.member_columns)
        errors[chunk] = 1 - predictions.probabilities[np.arange(len(columns)), columns]
    return errors


def propose_label_errors(model: Model) -> LabelErrors | None:
    """Refit the error rate of each source. Returns None if none has changed noticeably."""
    partition = model.state.partition
    columns = model.posterior.columns
    labels_by_source = defaultdict[str | None, list[tuple[int, int]]](list)
    for row, label in partition.labels.items():
        if (class_id := partition.get_current_id(label.class_id or 0)) in columns:
            labels_by_source[label.by].append((row, columns[class_id]))
    rates = {
        source: _fit_error_rate(model, labels[:: 1 + len(labels) // MAX_LABELS_PER_SOURCE])
        for source, labels in labels_by_source.items()
    }
    has_changed = any(
        abs(np.log(rate / model.get_label_error_rate(source))) > MIN_LOG_RATE_CHANGE
        for source, rate in rates.items()
    )
    return LabelErrors(tuple(rates.items())) if has_changed else None


def _fit_error_rate(model: Model, labels: list[tuple[int, int]]) -> float:
    """Fit r in p(label) = (1 - r) p + r (1 - p) / confusable classes, by EM, to (row, column)."""
    rows = [row for row, _ in labels]
    columns = [column for _, column in labels]
    features = predict_leave_one_out(model, model.assignments, rows, "row").features
    features.offsets = None
    if_correct = model.calibrator.predict_probabilities(features)[np.arange(len(rows)), columns]
    if_wrong = (1 - if_correct) / model.confusable_class_count
    rate = model.hyperparameters.label_error_rate
    prior_errors = rate * PRIOR_PSEUDOCOUNT
    for _ in range(EM_ITERATIONS):
        errors = rate * if_wrong / (rate * if_wrong + (1 - rate) * if_correct + 1e-12)
        rate = (float(errors.sum()) + prior_errors) / (len(rows) + PRIOR_PSEUDOCOUNT)
    return round(min(rate, 0.5), 4)
