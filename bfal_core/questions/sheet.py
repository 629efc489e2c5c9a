"""One sample beside several queries: which of these belong?"""

from collections.abc import Collection

import numpy as np

from bfal_core.acquisition.value import (
    Acquisition,
    compute_footprints,
    compute_overlap,
    compute_value_for_class,
)
from bfal_core.arrays import Float32Array
from bfal_core.log import Answer
from bfal_core.model.model import Model
from bfal_core.questions import pair
from bfal_core.questions.question import Page, Question, Timing

MAX_SHEET_TILES = 16


def compose_sheet(
    model: Model, acquisition: Acquisition, novelty: Float32Array, column: int, timing: Timing
) -> Page | None:
    """Fill a sheet for the class in `column` greedily. Returns None for fewer than two tiles.

    Each candidate's value is scaled by its `novelty`, and by its overlap with the earlier tiles.
    """
    state = model.state
    rows = acquisition.rows
    values = compute_value_for_class(acquisition, column) * novelty
    footprints = compute_footprints(model, rows, acquisition.cross_covariance)
    overlap = compute_overlap(footprints, footprints)
    tile_seconds = timing.tile + timing.click / 3  # about a third of the tiles need a click
    questions: list[Question] = []
    page_value = 0.0
    seconds = timing.page + timing.guard
    expected_matches = 0.0
    while len(questions) < MAX_SHEET_TILES:
        index = int(values.argmax())
        value = float(values[index])
        if value / tile_seconds <= model.hyperparameters.min_tile_rate * page_value / seconds:
            break
        values[index] = 0
        row = rows[index]
        kind = acquisition.get_kind(index, state.partition)
        if state.has_open_question(row) or not acquisition.is_worth_asking(index, column, kind):
            continue
        sample = questions[0].sample if questions else None
        question = pair.compose_pair(state, row, model.class_ids[column], kind, value, sample)
        if not question or model.get_column(question.sample) != column:
            continue
        if all(question.query != other.query for other in questions):
            questions.append(question)
            page_value += value
            seconds += timing.tile
            expected_matches += float(acquisition.predictions.probabilities[index, column])
            values *= 1 - overlap[index]
    if len(questions) < 2:
        return None
    # In the order of value, the likely matches would tend to come first.
    np.random.default_rng(questions[0].query).shuffle(questions)
    seconds += timing.click * min(expected_matches, len(questions) - expected_matches)
    return Page("sheet", questions, page_value, seconds)


def read_sheet(
    page: Page, yes: Collection[int], unsure: Collection[int], by: str | None
) -> list[Answer]:
    return [
        Answer(q.query, q.sample, None if i in unsure else i in yes, by, page.kind)
        for i, q in enumerate(page.questions)
    ]
