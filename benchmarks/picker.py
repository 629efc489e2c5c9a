"""A simulated person who picks classes, at the pace and error rates of bfal's simulated pages."""

import numpy as np

from bfal_core.questions.question import Timing
from ml_backend.simulation.annotator import YesNoAnnotator
from ml_backend.simulation.run import TILE_ERROR_FACTOR

TIMING = Timing(guard=Timing.tile)  # as in a project, a sheet is priced with an attention check
PAIR_SECONDS = TIMING.page + TIMING.tile
TYPING_SECONDS = 5.0  # to think of a name, and type it or find it by completion; assumed
SUGGESTION_COUNT = 6  # as in a lineup
GRID_SIZE = 16  # as on a sheet


class SimulatedPicker:
    """Accumulates `seconds`: viewing one class costs a pair, and each further class a tile."""

    def __init__(self, truth, seed):
        self.truth = truth
        self.seconds = 0.0
        self._class_count = truth.max() + 1
        self._rng = np.random.default_rng([seed, 1])
        self._error_rate = YesNoAnnotator(truth, None).error_rate

    def pick_class(self, row, suggested):
        """Read the suggestions up to the first that seems right, or else type the name."""
        self.seconds += TIMING.page
        for index, class_number in enumerate(suggested):
            if self._judge_tile(row, class_number, TILE_ERROR_FACTOR if index else 1):
                return class_number
        self.seconds += TYPING_SECONDS
        offset = (
            self._rng.integers(1, self._class_count) if self._draw_error(TILE_ERROR_FACTOR) else 0
        )
        return (self.truth[row] + offset) % self._class_count

    def name_group(self, name, suggested=()):
        """Read the suggestions up to `name`, or else type it. Naming a group is never wrong."""
        suggested = list(suggested)
        if name in suggested:
            self.seconds += TIMING.page + TIMING.tile * (suggested.index(name) + 1)
        else:
            self.seconds += TIMING.page + TIMING.tile * len(suggested) + TYPING_SECONDS

    def judge_grid(self, rows, class_number):
        """Return whether each image of a grid is judged to be of the class."""
        judgements = np.array(
            [self._judge_tile(row, class_number, TILE_ERROR_FACTOR) for row in rows]
        )
        self.seconds += TIMING.page + TIMING.click * min(judgements.sum(), (~judgements).sum())
        return judgements

    def _judge_tile(self, row, class_number, factor):
        self.seconds += TIMING.tile
        return (self.truth[row] == class_number) != self._draw_error(factor)

    def _draw_error(self, factor):
        return self._rng.random() < factor * self._error_rate
