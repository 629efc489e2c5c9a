"""One query beside the samples of its likeliest classes: which of these is it?"""

from collections.abc import Collection

import numpy as np

from bfal_core.acquisition.value import (
    Acquisition,
    compute_cumulative_gain,
    compute_expected_answers,
)
from bfal_core.log import Answer
from bfal_core.model.model import Model
from bfal_core.questions import pair
from bfal_core.questions.question import Page, Question, Timing

MAX_LINEUP_TILES = 6


def compose_lineup(
    model: Model, acquisition: Acquisition, index: int, first: Question, timing: Timing
) -> Page:
    """Extend the pair `first`, about the candidate `index`, by its next likeliest classes."""
    probabilities = acquisition.probabilities[index, None]
    is_class = acquisition.predictions.is_class[index, None]
    values = compute_cumulative_gain(probabilities, acquisition.gains[index, None], is_class)[0]
    # A lineup is read from the left, up to the first match.
    seconds = timing.page + timing.tile * compute_expected_answers(probabilities[0, :-1])
    min_rate = model.hyperparameters.min_tile_rate * (values / seconds).max()
    tile_count = 1 + int(np.argmax((values - min_rate * seconds)[:MAX_LINEUP_TILES]))
    questions = [first]
    for column in acquisition.outcomes[index, 1:tile_count].tolist():
        question = pair.compose_pair(model.state, first.query, model.class_ids[column], first.kind)
        if not question or question.query != first.query or acquisition.has_vote(index, column):
            break
        questions.append(question)
    last = len(questions) - 1
    return Page("lineup" if last else "pair", questions, float(values[last]), float(seconds[last]))


def read_lineup(
    page: Page, yes: Collection[int], unsure: Collection[int], by: str | None
) -> list[Answer]:
    """Nobody looks past the match, so the classes after it get no answer."""
    seen = page.questions[: min(yes) + 1] if yes else page.questions
    return [
        Answer(q.query, q.sample, None if i in unsure else i in yes, by, "lineup")
        for i, q in enumerate(seen)
    ]
