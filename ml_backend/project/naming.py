"""A project's catalogue of names: its features, the classes that it proposes, and search."""

import hashlib
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bfal_core import Class, Learner
from bfal_core.partition.names import get_name_key
from ml_backend.atomic_write import open_atomic
from ml_backend.embedding import EmbeddingModel
from ml_backend.embedding.encoder import Features
from ml_backend.embedding.name_matching import (
    NamePrototypes,
    compute_name_scores,
    select_representative_rows,
)
from ml_backend.embedding.search import SearchIndex
from ml_backend.embedding.text import TextModel, find_text_model
from ml_backend.errors import DiskFullError
from ml_backend.pool import Pool
from ml_backend.pool.class_catalogue import CatalogueEntry, make_catalogue, read_catalogue
from ml_backend.project.parents import CATALOGUE_PARENTS
from ml_backend.store import MetadataKey, Store

logger = logging.getLogger(__name__)

POLL_INTERVAL_SECONDS = 1.0
MAX_RETRY_DELAY_SECONDS = 30
# The step shares its thread with the pool's embedding, which waits this long for it.
MAX_STEP_SECONDS = 0.5
# The pool is shuffled, so its first rows are a sample of it.
SAMPLE_ROW_COUNT = 5_000
# With more answers than this for each class, proposing classes no longer saves any.
MAX_ANSWERS_PER_CLASS_TO_PROPOSE = 0.5
# Small, so that a search does not wait behind a long catalogue.
TEXT_BATCH_SIZE = 4
# The catalogue and pool size for which classes were last proposed.
PROPOSAL_KEY = MetadataKey[str | None]("head start", None)


class EmbeddedCatalogue(NamedTuple):
    key: str  # identifies the entries and the model
    entries: tuple[CatalogueEntry, ...]
    prototypes: NamePrototypes


class NameSuggester:
    """Reads and embeds a project's catalogue, as a step of the pool's embedding thread.

    Args:
        get_source: returns the catalogue's file, or else the source project's choices.
        get_classes: returns the current classes.
        on_change: called when the entries or their features have changed.
    """

    def __init__(
        self,
        pool: Pool,
        store: Store,
        get_source: Callable[[], Path | Sequence[str]],
        get_classes: Callable[[], Sequence[Class]],
        on_change: Callable[[], None],
    ) -> None:
        self.entries: tuple[CatalogueEntry, ...] = ()
        self.text_model = TextModel()
        self.is_text_model_requested = False
        # Why a catalogue file gives no suggestions.
        self.warning: str | None = None
        self._pool = pool
        self._store = store
        self._get_source = get_source
        self._get_classes = get_classes
        self._on_change = on_change
        self._source_version: object = None
        self._entries_digest = ""
        self._catalogues: dict[str, EmbeddedCatalogue] = {}
        # Kept, so that a bad photo or an edited name does not embed all other photos again.
        self._photo_features: dict[object, Features] = {}
        self._is_embedding = False
        self._update: Iterator[None] | None = None
        self._search_index: tuple[str, SearchIndex] | None = None
        self._proposal_key = store.get_metadata(PROPOSAL_KEY)
        self.step = pool.embedding.add_step("catalogue", self._run_step, MAX_RETRY_DELAY_SECONDS)

    @property
    def names(self) -> list[str]:
        return [entry.name for entry in self.entries]

    @property
    def problem(self) -> str | None:
        """Why the catalogue cannot be read, embedded or used for suggestions."""
        return self.step.problem or self.warning

    @property
    def progress(self) -> str | None:
        """A sentence on what the suggestions are waiting for."""
        if self._is_embedding and not self.text_model.progress:
            return "Reading the catalogue's names: suggestions are on their way"
        return self.text_model.progress

    def get_offered_names(self, classes: Sequence[Class], limit: int | None = None) -> list[str]:
        """Return the names of `classes` and the first `limit` of the catalogue, sorted."""
        class_names = {each.name for each in classes if each.name}
        used_keys = set(map(get_name_key, class_names))
        unused_names = (name for name in self.names[:limit] if get_name_key(name) not in used_keys)
        return sorted(class_names.union(unused_names))

    def get_embedded_catalogue(self) -> EmbeddedCatalogue | None:
        """Return the catalogue's features under the pool's current model, if they exist yet."""
        model = self._pool.model
        return self._catalogues.get(self._make_key(model)) if model else None

    def compute_scores(
        self, embedded: EmbeddedCatalogue, vectors: Features, features: Features
    ) -> Features:
        """Return (n, names) log odds for (n, d) `vectors`, in the pool of `features`."""
        center = features[:SAMPLE_ROW_COUNT].mean(axis=0, dtype=np.float32)
        return compute_name_scores(vectors, embedded.prototypes, center)

    def request_text_model(self) -> None:
        """Download the text model, even if no catalogue needs it."""
        self.is_text_model_requested = True
        self.step.wake_up()

    def get_search_index(self) -> tuple[SearchIndex, Features]:
        """Return the pool's current features, and an index of them."""
        while True:
            identity = self._pool.identity
            features = self._pool.get_features()
            if identity == self._pool.identity:
                break
        cached = self._search_index
        if cached is None or cached[0] != identity:
            cached = self._search_index = (identity, SearchIndex(features))
        return cached[1], features

    def propose_classes(self, learner: Learner, row_count: int) -> bool:
        """Propose a class to `learner` for each name that has none. Return whether any was.

        This happens once for a catalogue and a pool size, so that a restart changes no label. It
        is skipped after many answers, whose classes are better than these proposals.
        """
        pool = self._pool
        if (catalogue := self.get_embedded_catalogue()) is None:
            return False
        key = f"{catalogue.key} {row_count.bit_length()}"
        if key == self._proposal_key or row_count != pool.row_count or not pool.is_final:
            return False
        max_answer_count = MAX_ANSWERS_PER_CLASS_TO_PROPOSE * len(learner.classes())
        if self._store.pairs.count_answers() > max_answer_count:
            self._proposal_key = key
            return False
        sample = np.asarray(pool.get_features()[: min(row_count, SAMPLE_ROW_COUNT)], np.float32)
        scores = self.compute_scores(catalogue, sample, sample)
        scores[learner.labels()[: len(sample)] < 0] = -1
        rows = select_representative_rows(sample, scores, learner.confirmed()[: len(sample)])
        if rows:
            learner.propose(rows)
        self._proposal_key = key
        with suppress(DiskFullError):
            self._store.set_metadata(PROPOSAL_KEY, key)
        return bool(rows)

    def _run_step(self) -> float:
        """Continue the update for up to `MAX_STEP_SECONDS`. Return the seconds to wait."""
        deadline = time.monotonic() + MAX_STEP_SECONDS
        update = self._update or self._iter_update()
        # A generator that raises is finished, so the next call starts a new one.
        self._update = None
        for _ in update:
            if time.monotonic() > deadline:
                self._update = update
                return 0
        return POLL_INTERVAL_SECONDS

    def _iter_update(self) -> Iterator[None]:
        """Bring the entries and their features up to date, yielding after each model call."""
        self._prepare_search()
        self._read_source()
        model = self._pool.model
        final_model = self._pool.final_model
        if model is None or final_model is None:
            return
        yield from self._iter_embedding(model)
        # Ahead of the pool, so that classes can be proposed as soon as its features are final.
        tower = final_model.stages[-1].tower
        if tower is None or tower.path is not None:
            model = final_model
            yield from self._iter_embedding(model)
        if self.is_text_model_requested and (text_model := find_text_model(model)):
            self.text_model.prepare_weights(text_model)

    def _prepare_search(self) -> None:
        """Index the final features once the first labels exist, so that no search waits for it."""
        if not (self._pool.is_final and self._get_classes()):
            return
        index, features = self.get_search_index()
        index.prepare_projection(features, features.shape[1])
        if (text_model := find_text_model(self._pool.model)) and text_model.width:
            index.prepare_projection(features, text_model.width)

    def _read_source(self) -> None:
        source = self._get_source()
        version = (source, _get_file_version(source)) if isinstance(source, Path) else tuple(source)
        if version == self._source_version:
            return
        entries = read_catalogue(source) if isinstance(source, Path) else make_catalogue(source)
        photo_versions = [_get_file_version(photo) for entry in entries for photo in entry.photos]
        self._entries_digest = hashlib.sha256(ascii((entries, photo_versions)).encode()).hexdigest()
        parents = {entry.name: entry.parent for entry in entries if entry.parent}
        self._store.set_metadata(CATALOGUE_PARENTS, parents)
        self.entries = entries
        self._source_version = version
        self._catalogues = {}
        self.warning = None
        if isinstance(source, Path):
            self.warning = _get_model_warning(self._pool.final_model, bool(photo_versions))
        if self.warning:
            logger.warning("%s", self.warning)
        self._on_change()

    def _make_key(self, model: EmbeddingModel) -> str:
        parts = (self._entries_digest, model.identity, model.second and model.second.identity)
        return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]

    def _iter_embedding(self, model: EmbeddingModel) -> Iterator[None]:
        """Load the catalogue's features under `model`, computing them if they are not cached."""
        entries = self.entries
        key = self._make_key(model)
        name_indices = [index for index, entry in enumerate(entries) for _ in entry.photos]
        text_model = find_text_model(model)
        if key in self._catalogues or not entries or not (text_model or name_indices):
            return
        path = self._pool.directory / "catalogues" / f"{key}.npz"
        if not path.exists():
            # Names that classes already have, as after --extend-template, are worth no download.
            class_names = {each.name for each in self._get_classes()}
            if not class_names or class_names.issuperset(self.names):
                return
            if text_model and not self.text_model.prepare_weights(text_model):
                return
            self._is_embedding = True
            try:
                yield from self._iter_encoding(model, path)
            finally:
                self._is_embedding = False
        with np.load(path) as arrays:
            prototypes = NamePrototypes(
                len(entries), arrays["texts"], arrays["photos"], np.array(name_indices, np.int64)
            )
        self._catalogues[key] = EmbeddedCatalogue(key, entries, prototypes)
        self._on_change()

    def _iter_encoding(self, model: EmbeddingModel, path: Path) -> Iterator[None]:
        """Write the features of the entries' photos and texts to the .npz file at `path`."""
        photo_vectors = []
        for photo in (photo for entry in self.entries for photo in entry.photos):
            key = (model, model.second, photo, _get_file_version(photo))
            if key not in self._photo_features:
                self._photo_features[key] = self.text_model.encode_photo(model, photo)
                yield
            photo_vectors.append(self._photo_features[key])
        text_vectors: list[Features] = [np.empty((len(self.entries), 0), np.float32)]
        if text_model := find_text_model(model):
            text_vectors = []
            for texts in batched((entry.text for entry in self.entries), TEXT_BATCH_SIZE):
                text_vectors.append(self.text_model.encode_texts(text_model, texts))
                yield
        path.parent.mkdir(exist_ok=True)
        with open_atomic(path) as file:
            np.savez(file, texts=np.vstack(text_vectors), photos=np.array(photo_vectors))


def _get_model_warning(model: EmbeddingModel | None, has_photos: bool) -> str | None:
    """Return a warning if `model` can match neither a catalogue's names nor its photos."""
    if model is None:
        return "--classes completes names but suggests none, since the project has its own features"
    if has_photos or find_text_model(model):
        return None
    return (
        f"--classes completes names but suggests none, since the model {model.name} cannot read "
        "text: use --model default, or add reference photos in a column `image`"
    )


def _get_file_version(path: Path) -> tuple[int, int] | None:
    """Return the file's size and modification time, or None if it is missing."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns
