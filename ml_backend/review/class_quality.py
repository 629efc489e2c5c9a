"""Estimate each class's precision, and list the classes that it is confused with.

A class's precision is the fraction of its images that are of its examples' category. The learner
gives each unchecked image a probability p of that, which may be biased in any one class:

    P(correct) = sigmoid(logit(p) + b),    b ~ Normal(b0, CLASS_BIAS_STD),    b0 ~ Normal

b is the class's own bias, and b0 is shared. Only *random checks* update them: the learner's probes,
an audit's draws, and the images that an admin had drawn from a class. A check is compared with the
probability that was logged with its answer, so it stays valid while the labels improve.
"""

from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from scipy.special import expit, log_expit, logit, softmax

from bfal_core import Answer
from bfal_core.arrays import Float32Array, Float64Array, IndexArray
from ml_backend.project import Project, Snapshot
from ml_backend.project.question_scheduler import TO_CHECK
from ml_backend.review.accuracy_interval import Proportion
from ml_backend.review.errors import ConflictError
from ml_backend.store import MetadataKey

DEFAULT_CHECK_COUNT = 20
MAX_CHECK_COUNT = 500
MAX_CONFUSIONS = 3
MIN_CONFUSION_COUNT = 2  # a single image may be an annotator's error

SHARED_BIAS_MEAN = -0.25
SHARED_BIAS_STD = 1.5
CLASS_BIAS_STD = 1.2
MIN_PROBABILITY = 0.02  # of either outcome: the features cannot show every error
TAIL_PROBABILITY = 0.05
DRAW_COUNT = 1000
_BIASES = np.linspace(-8, 8, 81)
_LOGITS = np.linspace(logit(MIN_PROBABILITY), -logit(MIN_PROBABILITY), 41)

# For each item that was drawn from its class: the number of answers about it before the draw.
_DRAWN_ITEMS = MetadataKey[Mapping[str, int]]("class checks", {})


class Confusion(NamedTuple):
    """Annotators put `image_count` images that were predicted as one class in `class_id`."""

    class_id: int
    image_count: int


@dataclass(frozen=True)
class PrecisionPosterior:
    """The distribution of the number of correct labels in one class."""

    checked_count: int
    checked_rate: float  # the probability that a checked label is correct
    unchecked_count: int
    unchecked_rates: Float64Array  # (biases,) the same for an unchecked one
    bias_weights: Float64Array  # (biases,)

    def compute_interval(self) -> Proportion:
        """Return the mean of the precision, with its 90% interval."""
        rng = np.random.default_rng(0)  # The same evidence gives the same interval.
        rates = rng.choice(self.unchecked_rates, DRAW_COUNT, p=self.bias_weights)
        correct_counts = rng.binomial(self.unchecked_count, rates)
        correct_counts += rng.binomial(self.checked_count, self.checked_rate, DRAW_COUNT)
        # One image is of the class's category by definition.
        image_count = self.checked_count + self.unchecked_count
        draws = np.maximum(correct_counts, 1) / image_count
        low, high = np.quantile(draws, [TAIL_PROBABILITY, 1 - TAIL_PROBABILITY]).tolist()
        if image_count > 1:
            # A continuity correction: both quantiles of a small class can be "no error".
            low = min(low, 1 - 0.5 / image_count)
        mean = min(max(float(draws.mean()), low), high)
        return Proportion(round(mean, 4), round(low, 4), round(high, 4))


@dataclass(frozen=True)
class ClassQuality:
    posterior: PrecisionPosterior
    check_count: int  # answered random checks
    pending_check_count: int
    confusions: list[Confusion]  # the most frequent first

    @cached_property
    def precision(self) -> Proportion:
        """The precision with its 90% interval, sampled lazily since a page shows few classes."""
        return self.posterior.compute_interval()


class RandomCheck(NamedTuple):
    class_id: int
    probability: float  # predicted before the answer
    is_correct: bool


def get_class_qualities(project: Project, snapshot: Snapshot) -> dict[int, ClassQuality]:
    """Return the cached quality of each class in `snapshot` that has an image, by class id."""
    return _build_qualities(project, snapshot, tuple(project.store.get_metadata(TO_CHECK)))


def request_class_checks(project: Project, snapshot: Snapshot, class_id: int, count: int) -> None:
    """Queue questions about random unchecked images of a class, until `count` of them are pending.

    Raises ConflictError if the class has no unchecked image.
    """
    is_eligible = (snapshot.labels == class_id) & ~snapshot.checked
    # The scheduler does not ask again after "not sure", nor about an exemplar without a partner.
    is_eligible[[answer.query for answer in snapshot.answers if answer.same is None]] = False
    is_eligible[[class_.founder for class_ in snapshot.classes if not class_.members]] = False
    if not is_eligible.any():
        raise ConflictError(f"class {class_id} has no unchecked image to ask about")
    answer_counts = Counter(answer.query for answer in snapshot.answers)
    store = project.store
    with store.transaction():
        pending_rows = [row for row in _list_pending_rows(project, snapshot) if is_eligible[row]]
        is_eligible[pending_rows] = False
        shuffled_rows = np.random.default_rng().permutation(np.flatnonzero(is_eligible))
        rows = shuffled_rows[: max(count - len(pending_rows), 0)].tolist()
        drawn_items = {project.pool.get_item(row): answer_counts[row] for row in rows}
        store.set_metadata(_DRAWN_ITEMS, {**store.get_metadata(_DRAWN_ITEMS), **drawn_items})
        project.request_checks(list(dict.fromkeys([*drawn_items, *store.get_metadata(TO_CHECK)])))


def iter_random_checks(
    snapshot: Snapshot, drawn_rows: Mapping[int, int], audit_pairs: Container[object]
) -> Iterator[RandomCheck]:
    """Yield the answers in `snapshot` that tested a randomly drawn image against its label.

    Args:
        drawn_rows: for each row that was drawn from its class, the number of earlier answers.
        audit_pairs: the (query, sample) rows with which audits tested unconfirmed labels.
    """
    answer_counts = Counter[int]()
    for answer in snapshot.answers:
        is_drawn = drawn_rows.get(answer.query) == answer_counts[answer.query]
        answer_counts[answer.query] += 1
        if answer.same is None or answer.expected is None:
            continue
        is_audited = (answer.query, answer.sample) in audit_pairs
        if is_drawn or is_audited or answer.expected.probe == "image":
            query_id, class_id = _get_class_ids(snapshot, answer)
            # Later answers may have outvoted this one.
            is_correct = query_id == class_id and (answer.same or snapshot.checked[answer.query])
            if min(query_id, class_id) >= 0:
                yield RandomCheck(class_id, answer.expected.probability, bool(is_correct))


def estimate_precisions(
    snapshot: Snapshot, checks: list[RandomCheck]
) -> dict[int, PrecisionPosterior]:
    """Return the posterior of each class's precision, by class id."""
    is_labelled = snapshot.labels >= 0
    class_ids = np.flatnonzero(np.bincount(snapshot.labels[is_labelled]))
    class_count = len(class_ids)
    columns = np.searchsorted(class_ids, snapshot.labels[is_labelled])
    probabilities = snapshot.membership[is_labelled]
    is_checked = snapshot.checked[is_labelled]
    checked_counts = np.bincount(columns[is_checked], minlength=class_count)
    checked_sums = np.bincount(columns, probabilities * is_checked, class_count)
    histograms = np.zeros((class_count, len(_LOGITS)), np.int64)
    np.add.at(histograms, (columns[~is_checked], _find_bins(probabilities[~is_checked])), 1)
    unchecked_counts = histograms.sum(axis=1)
    unchecked_sums = histograms @ expit(_LOGITS[:, None] + _BIASES)
    unchecked_rates = unchecked_sums / np.maximum(unchecked_counts, 1)[:, None]
    checked_rates = np.minimum(checked_sums / np.maximum(checked_counts, 1), 1)
    posteriors = map(
        PrecisionPosterior,
        checked_counts.tolist(),
        checked_rates.tolist(),
        unchecked_counts.tolist(),
        unchecked_rates,
        _compute_bias_posteriors(class_ids.tolist(), checks),
        strict=True,
    )
    return dict(zip(class_ids.tolist(), posteriors, strict=True))


def count_confusions(snapshot: Snapshot) -> dict[int, list[Confusion]]:
    """Return, by class id, where annotators put the images that were first predicted as it."""
    counts = defaultdict[int, Counter[int]](Counter)
    asked_rows = set()
    for answer in snapshot.answers:
        if answer.query in asked_rows or not (answer.expected and answer.expected.options):
            continue
        asked_rows.add(answer.query)
        probabilities = [probability for _, probability in answer.expected.options]
        is_mispredicted = answer.same is False and probabilities[0] == max(probabilities)
        if is_mispredicted and snapshot.checked[answer.query]:
            actual_id, predicted_id = _get_class_ids(snapshot, answer)
            if actual_id != predicted_id >= 0:
                counts[predicted_id][actual_id] += 1
    return {
        class_id: [
            Confusion(other_id, count)
            for other_id, count in other_counts.most_common(MAX_CONFUSIONS)
            if count >= MIN_CONFUSION_COUNT
        ]
        for class_id, other_counts in counts.items()
    }


@lru_cache(maxsize=2)
def _build_qualities(
    project: Project, snapshot: Snapshot, requested_items: tuple[str, ...]
) -> dict[int, ClassQuality]:
    """Build the result of `get_class_qualities`. `requested_items` is only part of the key."""
    get_row = project.pool.get_row_for_item
    audit_pairs = {
        (get_row(image), get_row(sample))
        for audit in project.list_audits()
        for image, sample in _list_first_draws(project, audit.id)
    }
    checks = list(iter_random_checks(snapshot, _load_drawn_rows(project), audit_pairs))
    check_counts = Counter(check.class_id for check in checks)
    pending_counts = Counter(snapshot.labels[_list_pending_rows(project, snapshot)].tolist())
    confusions = count_confusions(snapshot)
    return {
        class_id: ClassQuality(
            posterior=posterior,
            check_count=check_counts[class_id],
            pending_check_count=pending_counts[class_id],
            confusions=confusions.get(class_id, []),
        )
        for class_id, posterior in estimate_precisions(snapshot, checks).items()
    }


def _list_first_draws(project: Project, audit_id: int) -> list[tuple[str, str]]:
    """Return (image, sample) of the first question about each unconfirmed image's own class."""
    sample_by_image: dict[str, str] = {}
    for draw in project.list_draws(audit_id):
        if draw.sample and not draw.rank and not draw.confirmed:
            sample_by_image.setdefault(draw.image, draw.sample)
    return list(sample_by_image.items())


def _load_drawn_rows(project: Project) -> dict[int, int]:
    """Return the stored `_DRAWN_ITEMS` by row."""
    return {
        row: answer_count
        for item, answer_count in project.store.get_metadata(_DRAWN_ITEMS).items()
        if (row := project.pool.get_row_for_item(item)) is not None
    }


def _list_pending_rows(project: Project, snapshot: Snapshot) -> list[int]:
    """Return the drawn rows that are still queued, unchecked and without an answer."""
    requested_items = set(project.store.get_metadata(TO_CHECK))
    answer_counts = Counter(answer.query for answer in snapshot.answers)
    return [
        row
        for row, earlier_count in _load_drawn_rows(project).items()
        if row < len(snapshot.labels)
        and not snapshot.checked[row]
        and answer_counts[row] <= earlier_count
        and project.pool.get_item(row) in requested_items
    ]


def _compute_bias_posteriors(class_ids: list[int], checks: list[RandomCheck]) -> Float64Array:
    """Return the (classes, biases) posterior of each class's b, with b0 integrated out."""
    columns = {class_id: column for column, class_id in enumerate(class_ids)}
    log_likelihoods = np.zeros((len(class_ids), len(_BIASES)))
    for class_id, probability, is_correct in checks:
        logits = logit(np.clip(probability, MIN_PROBABILITY, 1 - MIN_PROBABILITY)) + _BIASES
        log_likelihoods[columns[class_id]] += log_expit(logits if is_correct else -logits)
    likelihoods = softmax(log_likelihoods, axis=1)
    # (b0, b) the prior of b given b0
    class_prior = softmax(-0.5 * ((_BIASES - _BIASES[:, None]) / CLASS_BIAS_STD) ** 2, axis=1)
    log_evidence = np.log(likelihoods @ class_prior.T)  # (classes, b0)
    shared_log_prior = -0.5 * ((_BIASES - SHARED_BIAS_MEAN) / SHARED_BIAS_STD) ** 2
    shared_given_others = softmax(shared_log_prior + log_evidence.sum(0) - log_evidence, axis=1)
    weights = likelihoods * (shared_given_others @ class_prior)
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))


def _find_bins(probabilities: Float32Array) -> IndexArray:
    """Return the index of the nearest of `_LOGITS` for each of `probabilities`."""
    return np.searchsorted(expit((_LOGITS[1:] + _LOGITS[:-1]) / 2), probabilities)


def _get_class_ids(snapshot: Snapshot, answer: Answer) -> tuple[int, int]:
    """Return the current class ids of the query and of the sample."""
    return snapshot.labels.item(answer.query), snapshot.labels.item(answer.sample)
