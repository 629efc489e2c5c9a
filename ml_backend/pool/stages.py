"""The stages of the embedding pipeline: each fills one model's feature set, and one is in use."""

import logging
import shutil
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import batched
from typing import NamedTuple

import numpy as np

from bfal_core.projection import normalize_rows
from ml_backend.embedding import LARGE_MODEL, PIXELS, SMALL_MODEL, EmbeddingModel, find_model
from ml_backend.embedding.batch import EmbeddedImage, FailedImage, ImageOutcome, ImageRequest
from ml_backend.embedding.encoder import Features, join_features
from ml_backend.embedding.hub import MIN_FREE_BYTES, BackgroundDownload
from ml_backend.errors import BfalError
from ml_backend.formatting import format_duration, format_megabytes
from ml_backend.pool import intake
from ml_backend.pool.feature_set import FeatureSet
from ml_backend.pool.image_table import ImageTable
from ml_backend.pool.intake import Job, get_retry_delay
from ml_backend.pool.item_table import IMAGE_OF_ITEM, ItemTable

logger = logging.getLogger(__name__)

RETRY_SECONDS = 300
# With more of the pool unreadable than this, the features in use are the better ones.
MAX_IMPUTED_FRACTION = 0.1
MAX_DONORS = 5_000
IMPUTATION_BATCH_SIZE = 1000
# Of the default model's second stage, for announcing the cost of a large pool: see docs/speed.md.
IMAGES_PER_CORE_SECOND = 3.9
ROW_BYTES = 2 * (768 + 1536)  # both models' columns, as float16
MIN_IMAGES_TO_ANNOUNCE_COST = 100_000

_PENDING = "FROM pending JOIN items USING (row) WHERE feature_set = ?1 AND live_count"
_HAS_BASE_ROW = """NOT EXISTS (
    SELECT 1 FROM pending AS base WHERE base.row = items.row AND base.feature_set = ?2)"""

# An earlier model's features are dropped for the first stage's if they cover less of the pool.
MIN_PREVIOUS_COVERAGE = 0.9


class Stage:
    """Fills the feature set of `model`. With a `base`, each vector is joined to that stage's."""

    batch_size = 16

    def __init__(self, table: ImageTable, model: EmbeddingModel, base: Stage | None = None) -> None:
        self.model = replace(model, second=None)
        self.base = base
        # The model that gives a whole row of `features`.
        self.joined_model: EmbeddingModel = (
            replace(base.model, second=self.model) if base else self.model
        )
        name = f"{base.features.name}+{model.identity}" if base else model.identity
        self.features: FeatureSet = FeatureSet(table.database, name, self.joined_model)
        self.download = BackgroundDownload()
        # Why the stage is suspended, or was until its current attempt.
        self.problem: str | None = None
        self._table = table
        self._database = table.database
        self._items = ItemTable(table)
        self._set_ids = (self.features.id, base.features.id if base else None)
        self._resume_at = 0.0
        self._has_announced_cost = False

    @property
    def is_suspended(self) -> bool:
        return time.monotonic() < self._resume_at

    def suspend_after_error(self, error: Exception) -> None:
        """Stop the stage for `RETRY_SECONDS`. The pool goes on with the features that it has."""
        fallback = "the small model" if self.base else "the earlier features"
        if self.problem is None:
            logger.warning("Going on with %s: %s", fallback, error)
        self.problem = f"going on with {fallback}: {error}"
        self._resume_at = time.monotonic() + RETRY_SECONDS

    def reset_retries(self) -> None:
        statement = "UPDATE pending SET due = 0, failures = 0 WHERE feature_set = ? AND failures"
        self._database.execute(statement, self.features.id)

    def prepare_model(self) -> bool:
        """Return whether the model can run now, and start its download if rows are waiting for it.

        Raises BfalError if the download has failed, or the disk has no room for the features.
        """
        query = f"SELECT 1 {_PENDING} AND due <= ?2 LIMIT 1"
        if not self._database.fetch_value(query, self.features.id, time.time()):
            return True
        self.check_disk_space()
        tower = self.model.tower
        if tower is None or tower.path is not None:
            return True
        if self.download.ensure_started(tower.iter_download) and not self.problem:
            size = format_megabytes(tower.size)
            message = "Downloading %s, once: %s. Labeling does not wait for it."
            logger.warning(message, tower.repository, size)
        return False

    def check_disk_space(self) -> None:
        """Raise BfalError if the missing rows do not fit, and announce the cost of a large pool."""
        image_count = self._table.get_counts().waiting + self.features.missing_image_count
        feature_bytes = image_count * ROW_BYTES
        if (
            self.base
            and image_count >= MIN_IMAGES_TO_ANNOUNCE_COST
            and not self._has_announced_cost
        ):
            self._has_announced_cost = True
            logger.warning(
                "The large model needs %s on one core, and %s of disk, for %s images. "
                "It saves many answers; `--model %s` does without it.",
                format_duration(image_count / IMAGES_PER_CORE_SECOND),
                format_megabytes(feature_bytes),
                f"{image_count:,}",
                SMALL_MODEL,
            )
        directory = self._table.directory
        required_bytes = feature_bytes + MIN_FREE_BYTES
        if (free_bytes := shutil.disk_usage(directory).free) < required_bytes:
            raise BfalError(
                f"the features need {format_megabytes(required_bytes)} in {directory}, which has "
                f"{format_megabytes(free_bytes)}"
            )

    def get_due_jobs(self, limit: int) -> list[Job]:
        query = f"""SELECT due_rows.row, url, shape FROM (
                SELECT row, {IMAGE_OF_ITEM} AS image_id {_PENDING} AND {_HAS_BASE_ROW} AND due <= ?3
                ORDER BY is_imputed, row LIMIT ?4
            ) AS due_rows CROSS JOIN images USING (image_id)"""
        records = self._database.execute(query, *self._set_ids, time.time(), limit)
        return list(map(Job._make, records))

    def make_request(self, job: Job) -> ImageRequest:
        return ImageRequest(job.url, job.shape)

    def record_outcomes(self, jobs: Sequence[Job], outcomes: Sequence[ImageOutcome]) -> None:
        """Store the vectors of the files that still show their items, and retry the rest later."""
        vectors = {}
        with self._database.transaction():
            for job, outcome in zip(jobs, outcomes, strict=True):
                if isinstance(outcome, FailedImage):
                    self._record_failure(job.id, outcome.reason)
                elif outcome.vector is None or not self._is_same_picture(job.id, outcome):
                    self._record_failure(job.id, "the file has changed")
                elif self.base:
                    vectors[job.id] = join_features(
                        self.base.features.read_row(job.id), outcome.vector
                    )
                else:
                    vectors[job.id] = outcome.vector
            self.features.write_rows(vectors)
        if vectors:
            self.problem = None

    def complete_features(self, fallback: FeatureSet | None) -> bool:
        """Impute the rows that cannot be embedded, and publish the set. Return False if too early.

        `fallback` is the set that the pool uses meanwhile, if there is one. Raises BfalError if so
        many images are unreadable that the pool should keep using it.
        """
        features = self.features
        item_count = self._items.get_count()
        reference = self.base.features if self.base else fallback
        if not item_count or (self.base and self.base.features.row_count < item_count):
            return False
        if features.row_count < item_count:
            # A model that cannot run must not keep new images from the learner.
            must_impute = self.is_suspended and features.is_complete
            if not must_impute and self._has_untried_rows():
                return False
            if fallback and not features.is_complete:
                self._check_unreadable_fraction()
            if not self._impute_rows(item_count, reference):
                return False
        if not self.get_due_jobs(1):
            self.problem = None
        elif features.is_complete:
            return True  # Imputed rows are being replaced, and are published together.
        features.publish_rows()
        return True

    def _is_same_picture(self, row: int, outcome: EmbeddedImage) -> bool:
        item = self._items.get_stored_item(row)
        return item.digest is None or outcome.digest in (item.digest, item.file_digest)

    def _record_failure(self, row: int, reason: str) -> None:
        where = "WHERE row = ? AND feature_set = ?"
        statement = (
            f"UPDATE pending SET failures = failures + 1, reason = ? {where} RETURNING failures"
        )
        for (failure_count,) in self._database.execute(statement, reason, row, self.features.id):
            retry_at = time.time() + get_retry_delay(failure_count)
            statement = f"UPDATE pending SET due = ? {where}"
            self._database.execute(statement, retry_at, row, self.features.id)

    def _has_untried_rows(self) -> bool:
        query = (
            f"SELECT 1 {_PENDING} AND {_HAS_BASE_ROW} AND is_imputed = 0 AND failures < ?3 LIMIT 1"
        )
        return bool(self._database.fetch_value(query, *self._set_ids, intake.MAX_SILENT_FAILURES))

    def _check_unreadable_fraction(self) -> None:
        missing_count = self.features.missing_image_count
        if missing_count > MAX_IMPUTED_FRACTION * self._table.get_counts().embedded:
            query = f"SELECT reason {_PENDING} AND reason IS NOT NULL LIMIT 1"
            reason = self._database.fetch_value(query, self.features.id)
            raise BfalError(f"{missing_count:,} images cannot be read again ({reason})")

    def _impute_rows(self, item_count: int, reference: FeatureSet | None) -> bool:
        """Give each missing row the vector of its nearest embedded neighbor in `reference`.

        Answers about a deleted picture still count, so it has to stay near similar ones. A row
        that `reference` lacks gets the mean vector. Returns False if no row is embedded yet.
        """
        query = """SELECT row FROM items WHERE NOT EXISTS (
            SELECT 1 FROM pending WHERE row = items.row AND feature_set = ?) ORDER BY row LIMIT ?"""
        donors = np.array(self._database.fetch_column(query, self.features.id, MAX_DONORS))
        if not len(donors):
            return False
        donor_vectors = np.array([self.features.read_row(row) for row in donors.tolist()])
        mean_vector = donor_vectors.mean(axis=0)
        reference_vectors = reference.read_rows() if reference else donor_vectors[:0]
        keyed_donors = donors[donors < len(reference_vectors)]
        donor_keys = reference_vectors[keyed_donors]
        donor_keys = normalize_rows(donor_keys.astype(np.float32))

        def impute_vector(row: int) -> Features:
            if row >= len(reference_vectors) or not len(donor_keys):
                return mean_vector
            key = reference_vectors[row].astype(np.float32)
            similarities: Features = donor_keys @ key
            vector: Features = donor_vectors[int(similarities.argmax())]
            if self.base:
                # The first columns are the item's own, weighted as in any joined row.
                own_columns = join_features(key, vector[len(key) :])[: len(key)]
                return np.concatenate([own_columns, vector[len(key) :]])
            return vector

        query = "SELECT row FROM pending WHERE feature_set = ? AND is_imputed = 0 AND row < ?"
        missing_rows = self._database.fetch_column(query, self.features.id, item_count)
        for rows in batched(missing_rows, IMPUTATION_BATCH_SIZE, strict=False):
            self.features.write_rows({row: impute_vector(row) for row in rows}, is_imputed=True)
        return True


class ModelFeatures(NamedTuple):
    """A feature set, and the model that gives its rows: None for a user's own features."""

    features: FeatureSet
    model: EmbeddingModel | None


class EmbeddingProgress(NamedTuple):
    """A sentence on what embedding is doing, and the fraction of that work that is done."""

    text: str
    fraction: float


class StageList:
    """The stages of `model` in order, or no stage if `model` is None.

    The pool uses the last stage that is complete. If the cache was last used with another model or
    recipe, it uses that model's features until its own last stage is complete.
    """

    def __init__(self, table: ImageTable, model: EmbeddingModel | None) -> None:
        self._table = table
        self.stages: list[Stage] = []
        for stage_model in model.stages if model else ():
            self.stages.append(Stage(table, stage_model, self.stages[-1] if self.stages else None))
        # In order of preference. `_active_index` only ever increases.
        self._candidates = [ModelFeatures(s.features, s.joined_model) for s in self.stages] or [
            ModelFeatures(FeatureSet(table.database, table.directory.name), None)
        ]
        self.first_features = self._candidates[0].features
        self._previous = self._find_previous()
        self._active_index = 0
        self._recorded_features: FeatureSet | None = None
        # The stage in progress, when it was first seen, and how many images it had left then.
        self._rate_sample: tuple[Stage, float, int] | None = None

    def get_active(self) -> ModelFeatures:
        """Return the features to use now. All sets have the same item in the same row."""
        if (previous := self._previous) and not self._can_replace(previous.features):
            return previous
        self._previous = None
        for index in range(self._active_index + 1, len(self._candidates)):
            if self._candidates[index].features.is_complete:
                self._active_index = index
        return self._candidates[self._active_index]

    def record_use(self) -> None:
        """Store which features are in use, for a later start with another model."""
        features = self.get_active().features
        if features is not self._recorded_features:
            features.record_use()
            self._recorded_features = features

    def get_fallback(self, stage: Stage) -> FeatureSet | None:
        """Return the features in use, unless they are those of `stage`."""
        features = self.get_active().features
        return None if features is stage.features else features

    def count_unfinished_images(self) -> int:
        """Count the embedded images that wait for a stage which is able to run."""
        return max((count for _, count in self._get_backlogs()), default=0)

    def get_progress(self) -> EmbeddingProgress | None:
        """Describe the work in progress. Return None once every image has its final features."""
        counts = self._table.get_counts()
        download = self._get_download_progress()
        if counts.waiting:
            text = f"Embedding {counts.embedded:,} of {counts.images:,} images"
            text += f". {download.text}" if download else ""
            return EmbeddingProgress(text, 1 - counts.waiting / counts.images)
        if download:
            return download
        for stage, remaining_count in self._get_backlogs():
            done_count = max(counts.embedded - remaining_count, 0)
            action = "Improving the features" if stage.base else "Updating the features"
            text = f"{action}: {done_count:,} of {counts.embedded:,} images"
            if seconds := self._estimate_remaining_seconds(stage, remaining_count):
                text += f", {format_duration(seconds)} left"
            return EmbeddingProgress(text, done_count / max(counts.embedded, 1))
        self._rate_sample = None
        return None

    def _get_backlogs(self) -> list[tuple[Stage, int]]:
        """Return each unfinished stage with its number of images, up to one that has a problem."""
        backlogs = []
        has_images = self._table.get_counts().embedded > 0
        active = self.get_active().features
        for stage in self.stages:
            if stage.problem:
                break
            features = stage.features
            if count := features.missing_image_count:
                backlogs.append((stage, count))
            elif has_images and features is not active and not features.is_complete:
                # The last image is not final before the learner can have the rows.
                backlogs.append((stage, 1))
        return backlogs

    def _estimate_remaining_seconds(self, stage: Stage, remaining_count: int) -> float | None:
        sample = self._rate_sample
        if sample is None or sample[0] is not stage or sample[2] < remaining_count:
            sample = self._rate_sample = (stage, time.monotonic(), remaining_count)
        _, started_at, initial_count = sample
        if remaining_count == initial_count:
            return None
        return remaining_count * (time.monotonic() - started_at) / (initial_count - remaining_count)

    def _get_download_progress(self) -> EmbeddingProgress | None:
        for stage in self.stages:
            tower = stage.model.tower
            byte_count = stage.download.byte_count
            if tower and byte_count is not None:
                total = format_megabytes(tower.size)
                text = f"Downloading the large model: {byte_count / 1e6:,.0f} of {total}"
                return EmbeddingProgress(text, byte_count / tower.size)
        return None

    def _can_replace(self, previous: FeatureSet) -> bool:
        """Return whether a stage's features are now the better choice than `previous`."""
        row_count = previous.row_count
        final = self.stages[-1].features
        if final.is_complete and final.row_count >= row_count:
            return True
        # New images cannot join the earlier features, so do not keep many of them waiting.
        is_stuck = any(stage.problem for stage in self.stages)
        min_coverage = 1 if is_stuck else MIN_PREVIOUS_COVERAGE
        return row_count < min_coverage * self.first_features.row_count

    def _find_previous(self) -> ModelFeatures | None:
        """Return the features that were last used, if they are of another model that is known."""
        database = self._table.database
        models = [stage.model for stage in self.stages]
        last_own_use = max(candidate.features.last_use for candidate in self._candidates)
        query = (
            "SELECT name, model_name FROM feature_sets WHERE last_use > ? ORDER BY last_use DESC"
        )
        for name, model_name in database.execute(query, last_own_use) if self.stages else ():
            first_identity, _, second_identity = name.partition("+")
            model = find_model_by_identity(first_identity, models, model_name)
            second = find_model_by_identity(second_identity, models)
            if model and bool(second) == bool(second_identity):
                # A damaged file of another model is no obstacle to embedding with this one.
                with suppress(BfalError):
                    return ModelFeatures(FeatureSet(database, name), replace(model, second=second))
        return None


def find_model_by_identity(
    identity: str, models: Iterable[EmbeddingModel], model_name: str | None = None
) -> EmbeddingModel | None:
    """Return the model with `identity`: one of `models`, `model_name` or a built-in one.

    Its resolution and recipe may differ from theirs.
    """
    candidates = list(models)
    for name in filter(None, (SMALL_MODEL, LARGE_MODEL, PIXELS, model_name)):
        with suppress(BfalError):
            candidates.append(find_model(name))
    return next(filter(None, (model.match_identity(identity) for model in candidates)), None)
