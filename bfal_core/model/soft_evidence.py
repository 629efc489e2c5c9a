"""What an answer about one class implies for the query's other likely classes."""

import math
from collections import Counter, defaultdict

from scipy.special import gammainc

from bfal_core.hyperparameters import Hyperparameters
from bfal_core.log import Answer
from bfal_core.partition import Partition


class SoftEvidence:
    """Derived from the probabilities that are logged with each answer, so replay restores it.

    Attributes:
        soft_labels: for a row whose last answer was "no" on a sheet, the probability of each
            remaining class, by the class id at that time.
    """

    def __init__(self, hyperparameters: Hyperparameters) -> None:
        self._hyperparameters = hyperparameters
        self.soft_labels: dict[int, dict[int, float]] = {}
        self._refused_samples = defaultdict[int, list[int]](list)  # by a query that had no class
        self._duplicate_log_odds = defaultdict[int, defaultdict[int, float]](
            lambda: defaultdict(float)
        )

    def add_answer(self, answer: Answer, weight: float) -> None:
        """Update the evidence with an answer whose annotator has this `weight`."""
        if answer.same is None or not weight:
            return
        self.soft_labels.pop(answer.query, None)
        if not (answer.expected and answer.expected.options):
            return
        if not answer.same:
            self._refused_samples[answer.query].append(answer.sample)
        (class_id, probability), *alternatives = answer.expected.options
        likelihood = self._compute_likelihood(answer.same, probability)
        # The Bayes factor for "a and b are one class" is p(answer | p_a + p_b) / p(answer | p_a).
        for other_id, other_probability in alternatives:
            if_merged = self._compute_likelihood(answer.same, probability + other_probability)
            log_bayes_factor = weight * math.log(if_merged / likelihood)
            self._duplicate_log_odds[class_id][other_id] += log_bayes_factor
            self._duplicate_log_odds[other_id][class_id] += log_bayes_factor
        # After a pair or on a lineup, the next class is asked about at once.
        if answer.format == "sheet" and not answer.same and weight == 1:
            scale = self._compute_likelihood(False, 0) / likelihood
            posterior = {other_id: scale * prior for other_id, prior in alternatives}
            threshold = self._hyperparameters.min_soft_label_probability
            if max(posterior.values(), default=0) >= threshold:
                self.soft_labels[answer.query] = posterior

    def get_soft_label(self, partition: Partition, row: int) -> dict[int, float]:
        """Return the row's soft label, by current class id. It is empty if there is none."""
        probabilities = defaultdict[int, float](float)
        for logged_id, probability in self.soft_labels.get(row, {}).items():
            if (class_id := partition.get_current_id(logged_id)) is not None:
                probabilities[class_id] += probability
        if not probabilities and (part_ids := partition.get_part_ids(row)):
            return dict.fromkeys(part_ids, 1 / len(part_ids))
        return probabilities

    def get_duplicate_log_odds(
        self, partition: Partition, class_id: int
    ) -> dict[int | None, float]:
        """Return the log Bayes factor for `class_id` being one with each other class, by id."""
        weight = self._hyperparameters.duplicate_evidence_weight
        log_odds = defaultdict[int | None, float](float)
        for joined_id in partition.get_joined_ids(class_id):
            for other_id, log_bayes_factor in self._duplicate_log_odds.get(joined_id, {}).items():
                log_odds[partition.get_current_id(other_id)] += weight * log_bayes_factor
        return log_odds

    def count_excusable_refusals(
        self, partition: Partition, members: list[int]
    ) -> dict[int, float]:
        """Return, by class id, how many "no" answers of `members` a duplicate class would have too.

        An image that gets a false "no" from its class joins a duplicate of it, if there is one. So
        the duplicate collects these errors, whose number is Poisson with mean e * members. k of
        them count as log P(at least k) / log e answers, and at least as one.
        """
        samples = (sample for row in members for sample in self._refused_samples.get(row, ()))
        refusal_counts = Counter(filter(None, map(partition.get_class_id, samples)))
        error_rate = self._hyperparameters.answer_error_rate
        excused = {}
        for class_id, count in refusal_counts.items():
            if count > 1:
                tail = gammainc(count, error_rate * partition.count_members(class_id))
                counted = math.log(max(tail, error_rate**count, 1e-300), error_rate)
                excused[class_id] = count - max(counted, 1)
        return excused

    def _compute_likelihood(self, same: bool, match_probability: float) -> float:
        error = self._hyperparameters.answer_error_rate
        yes = error + (1 - 2 * error) * min(match_probability, 1)
        return yes if same else 1 - yes
