"""The model's prediction for a question before its answer, which is logged with the answer."""

import numpy as np

from bfal_core.arrays import Float32Array, argsort_top_k
from bfal_core.log import Answer, Expectation, Probe
from bfal_core.model.calibrator import encode_case
from bfal_core.model.leave_one_out import predict_leave_one_out
from bfal_core.model.model import Model
from bfal_core.model.probes import MAX_UNRELATED_PROBABILITY

LOGGED_CLASS_COUNT = 4
MIN_LOGGED_PROBABILITY = 0.02


def predict_answers(model: Model, answers: list[Answer]) -> list[Expectation | None]:
    """Return the prediction for each answer, or None if its sample has no eligible class.

    Answers about one query, as on a lineup, are each conditioned on those before them.
    """
    if not model.class_ids:
        return [None] * len(answers)
    subjects = [_get_subject_row(model, answer) for answer in answers]
    index_by_row = {row: index for index, row in enumerate(dict.fromkeys(subjects))}
    predictions = predict_leave_one_out(model, model.assignments, list(index_by_row))
    features = predictions.features
    expectations: list[Expectation | None] = []
    for answer, subject in zip(answers, subjects, strict=True):
        index = index_by_row[subject]
        column = model.get_column(answer.sample)
        if column is None or features.votes[index, column] == -np.inf:
            expectations.append(None)
            continue
        probabilities = predictions.probabilities[index]
        probability = round(float(probabilities[column]), 4)
        is_member = predictions.member_columns[index] is not None
        is_unrelated_pair = bool(
            predictions.is_class[index]
            and probability < MAX_UNRELATED_PROBABILITY
            and not features.votes[index, column]
        )
        expectations.append(
            Expectation(
                probability=probability,
                is_group=bool(predictions.is_group[index]),
                features=encode_case(features.build_case(index, probabilities, column)),
                options=() if is_member else _list_options(model, probabilities, column),
                probe="classes" if is_unrelated_pair else _get_image_probe(model, answer),
            )
        )
        vote = 1 if answer.same else -1
        features.votes[index, column] += vote
        probabilities[column] *= np.exp(vote * model.calibrator.vote_weight)
        probabilities /= probabilities.sum() + 1e-30
    return expectations


def _list_options(
    model: Model, probabilities: Float32Array, asked_column: int
) -> tuple[tuple[int, float], ...]:
    """Return (class id, probability) for the class asked about, then for its likely rivals."""
    likeliest = argsort_top_k(probabilities[:-1], LOGGED_CLASS_COUNT).tolist()
    rivals = [
        column
        for column in likeliest
        if column != asked_column and probabilities[column] > MIN_LOGGED_PROBABILITY
    ]
    return tuple(
        (model.class_ids[column], round(float(probabilities[column]), 3))
        for column in (asked_column, *rivals)
    )


def _get_image_probe(model: Model, answer: Answer) -> Probe | None:
    question = model.state.open_questions.get(frozenset((answer.query, answer.sample)))
    return "image" if question and question.is_probe and question.kind != "classes" else None


def _get_subject_row(model: Model, answer: Answer) -> int:
    """Return the query, or its class's representative if the question was about two classes."""
    partition = model.state.partition
    question = model.state.open_questions.get(frozenset((answer.query, answer.sample)))
    class_id = partition.get_class_id(answer.query)
    if class_id and question and question.kind == "classes":
        return partition.get_representative_row(class_id)
    return answer.query
