"""Provisional classes, which the model opens and closes without spending an answer."""

from collections.abc import Collection, Iterable
from itertools import islice

import numpy as np

from bfal_core.acquisition.value import Acquisition
from bfal_core.log import Close, Open
from bfal_core.model.inducing import group_by_cell
from bfal_core.model.leave_one_out import predict_leave_one_out
from bfal_core.model.model import Model

MAX_MEDOID_SAMPLE = 200
DECISIVE_ODDS = 8  # of "new" against the likeliest class
MAX_REVIEWED_CLASSES = 256  # the smallest untested classes, after each merge


class Discovery:
    """Writes the `Open` and `Close` entries of provisional classes."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._state = model.state

    def open_cluster_classes(self, proposed_rows: Collection[int] = ()) -> None:
        """Open a class for each of `proposed_rows`, and at the medoid of each cluster without one.

        An untested class moves to the medoid of its cluster, and keeps its id.
        """
        model = self._model
        partition = self._state.partition
        untested = self._list_untested_classes()
        id_by_cluster = {cluster: class_id for class_id, cluster in reversed(untested.items())}
        self.close_classes(untested)
        self._open_classes(filter(self._is_free, proposed_rows))
        members = (row for class_id in model.class_ids for row in partition.iter_members(class_id))
        occupied = set(self._get_clusters(members))
        for cluster, nodes in group_by_cell(model.prior.clusters):
            rows = list(filter(self._is_free, model.inducing.rows[nodes].tolist()))
            if rows and cluster not in occupied:
                class_id = id_by_cluster.get(cluster, partition.last_id + 1)
                self._state.event_log.append_model_entry(Open(class_id, self._find_medoid(rows)))
        if not partition.get_class_ids():
            self._open_classes(islice(filter(self._is_free, range(len(self._state.points))), 1))
        model.synchronize_with_log()
        model.assignments = model.compute_exact_assignments()

    def close_labelled_clusters(self, labelled_rows: list[int]) -> None:
        """Close each untested class in whose cluster a label has put another class."""
        if untested := self._list_untested_classes():
            occupied = set(self._get_clusters(labelled_rows))
            self.close_classes([i for i, cluster in untested.items() if cluster in occupied])

    def open_new_class(self, acquisition: Acquisition) -> bool:
        """Open a class for at most one candidate, and return whether one was opened.

        A candidate qualifies if every class has refused it, or if "new" is its likeliest option
        after a refusal.
        """
        hyperparameters = self._model.hyperparameters
        predictions = acquisition.predictions
        new = predictions.probabilities[:, -1]
        best = predictions.probabilities[:, :-1].max(axis=1)
        is_refused = predictions.features.votes[:, :-1] < 0
        # Among hundreds of classes, no option may ever reach the minimum probability.
        threshold = np.minimum(hyperparameters.min_new_class_probability, DECISIVE_ODDS * best)
        qualifies = is_refused.any(axis=1) & (new > np.maximum(best, threshold))
        qualifies |= is_refused.all(axis=1) & (new > 0)
        for index in np.argsort(-new, kind="stable").tolist():
            row = predictions.rows[index]
            is_member = predictions.member_columns[index] is not None
            if qualifies[index] and not is_member and not self._is_shown(row):
                self._open_classes([row])
                return True
        return False

    def close_duplicate_classes(self) -> None:
        """Close each untested class that is more likely one other class than its own.

        The first probability is scaled by the fraction of tested classes that were duplicates, so
        nothing is closed until answers show that this pool has them.
        """
        model = self._model
        representatives = model.posterior.representative_rows
        untested = [model.posterior.columns[i] for i in self._list_untested_classes()]
        columns = sorted(untested, key=model.assignments.sizes.__getitem__)[:MAX_REVIEWED_CLASSES]
        if not columns:
            return
        rows = [representatives[column] for column in columns]
        predictions = predict_leave_one_out(model, model.assignments, rows, "class")
        tested_count = model.merge_count + model.confirmed_class_count
        duplicate_fraction = model.merge_count / (tested_count + 1)
        closed = set[int]()
        targets = set[int]()
        for column, probabilities in zip(columns, predictions.probabilities, strict=True):
            target = int(probabilities[:-1].argmax())
            is_duplicate = duplicate_fraction * probabilities[target] > probabilities[-1]
            if is_duplicate and column not in targets and target not in closed:
                closed.add(column)
                targets.add(target)
        self.close_classes([model.class_ids[column] for column in sorted(closed)])

    def close_classes(self, class_ids: Collection[int]) -> None:
        for class_id in class_ids:
            self._state.event_log.append_model_entry(Close(class_id))
        if class_ids:
            self._model.synchronize_with_log()

    def _open_classes(self, rows: Iterable[int]) -> None:
        for row in rows:
            self._state.open_class(row)
        self._model.synchronize_with_log()

    def _find_medoid(self, rows: list[int]) -> int:
        """Return the row with the largest posterior covariance with the others."""
        posterior = self._model.posterior
        covariance = posterior.get_cross_covariance(rows[:: 1 + len(rows) // MAX_MEDOID_SAMPLE])
        return rows[posterior.interpolate_values(rows, covariance.sum(axis=0)[:, None]).argmax()]

    def _get_clusters(self, rows: Iterable[int]) -> list[int]:
        cells = self._model.inducing.get_interpolation(list(rows)).cells
        return list(self._model.prior.clusters[cells].tolist())

    def _list_untested_classes(self) -> dict[int, int]:
        """Return the cluster of each provisional class that no question was about, by class id."""
        partition = self._state.partition
        provisional = filter(partition.is_provisional, self._model.class_ids)
        rows = {class_id: partition.get_representative_row(class_id) for class_id in provisional}
        rows = {
            class_id: row
            for class_id, row in rows.items()
            if not partition.clustering.votes.get(row) and not self._is_shown(row)
        }
        return dict(zip(rows, self._get_clusters(rows.values()), strict=True)) if rows else {}

    def _is_free(self, row: int) -> bool:
        """Return whether `row` can be shown, and has neither a class nor votes."""
        partition = self._state.partition
        is_taken = partition.get_class_id(row) or partition.clustering.votes.get(row)
        return self._state.can_show(row) and not is_taken

    def _is_shown(self, row: int) -> bool:
        return any(row in pair for pair in self._state.open_questions)
