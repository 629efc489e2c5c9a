"""Match texts with images: search by text and by example, and names for unnamed classes."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from scipy.special import softmax

from bfal_core.arrays import BoolArray, Float32Array, IndexArray
from bfal_core.partition.names import get_name_key
from ml_backend.embedding.name_matching import suggest_names
from ml_backend.embedding.text import count_missing_bytes, find_text_model
from ml_backend.formatting import format_megabytes
from ml_backend.project import Project
from ml_backend.project.naming import EmbeddedCatalogue
from ml_backend.project.parents import load_imported_parents
from ml_backend.review.class_similarity import compute_class_means
from ml_backend.review.classes import MAX_TINY_CLASS_SIZE, ClassOverview
from ml_backend.review.errors import ConflictError, UnknownImageError

# A first suggestion is confident from this posterior over all names and none, if no other class
# matches the name better.
MIN_CONFIDENT_PROBABILITY = 0.5


class Suggestions(NamedTuple):
    names: dict[int, list[str]]  # by class id, best first
    confident_ids: set[int]


NO_SUGGESTIONS = Suggestions({}, set())
# The catalogue's key and the suggestions, for each overview that is still in use.
_cache: WeakKeyDictionary[ClassOverview, tuple[str, Suggestions]] = WeakKeyDictionary()


class SearchHit(NamedTuple):
    row: int
    score: float  # the cosine similarity to the query


class DownloadRequiredError(ConflictError):
    def __init__(self, byte_count: int) -> None:
        size = format_megabytes(byte_count)
        super().__init__(f"searching by text needs a download of {size}, once")


class DownloadPendingError(ConflictError):
    """The text model's download has been requested and is not complete."""


def get_text_search_error(project: Project) -> ConflictError | None:
    """Return the error that a text search would raise now, or None if it is available."""
    model = find_text_model(project.pool.model)
    if not model and find_text_model(project.pool.final_model):
        return ConflictError("searching by text starts once the large model has seen every image")
    if not model:
        return ConflictError("searching by text needs the default model's features")
    missing_bytes = count_missing_bytes(model)
    if not missing_bytes:
        return None
    namer = project.namer
    if namer.text_model.progress or namer.is_text_model_requested:
        status = namer.text_model.progress or namer.step.problem
        return DownloadPendingError(status or "the download is starting")
    return DownloadRequiredError(missing_bytes)


def search_by_text(
    project: Project, classes: ClassOverview, text: str, count: int
) -> list[SearchHit]:
    """Return the `count` labelled rows that match `text` best, in descending order of score."""
    if error := get_text_search_error(project):
        raise error
    model = find_text_model(project.pool.model)
    if not model:
        raise ConflictError("the pool's features have just changed: try again")
    (vector,) = project.namer.text_model.encode_texts(model, [text])
    index, features = project.namer.get_search_index()
    is_labelled = classes.get_labelled_mask()[: len(features)]
    return [SearchHit(*hit) for hit in index.search_by_text(features, vector, is_labelled, count)]


def search_by_example(
    project: Project, classes: ClassOverview, task_id: int, count: int
) -> list[SearchHit]:
    """Return the `count` labelled rows most similar to the image of `task_id`, including it."""
    index, features = project.namer.get_search_index()
    row = project.pool.get_row_for_task(task_id)
    if row is None or row >= len(features):
        raise UnknownImageError(task_id)
    is_labelled = classes.get_labelled_mask()[: len(features)]
    scales = classes.snapshot.get_feature_scales(features.shape[1])
    hits = index.search_by_example(features, features[row], is_labelled, count, scales)
    return [SearchHit(*hit) for hit in hits]


class CatalogueUsage(NamedTuple):
    name: str
    description: str
    classes: list[int]  # the ids of the classes with this name
    suggested_for: list[int]  # the ids of the unnamed classes whose first suggestion it is


def get_name_suggestions(project: Project, classes: ClassOverview) -> dict[int, list[str]]:
    """Return the suggested names, best first, of each unnamed class id that has any."""
    return _get_suggestions(project, classes).names


def get_confident_names(project: Project, classes: ClassOverview) -> dict[int, str]:
    """Return the first suggestion by class id, where it is confident."""
    names, confident_ids = _get_suggestions(project, classes)
    # A Taxonomy's inner nodes are in the catalogue too, but are no class's name.
    parent_names = set(load_imported_parents(project.store).values())
    first_names = {class_id: names[class_id][0] for class_id in sorted(confident_ids)}
    return {class_id: name for class_id, name in first_names.items() if name not in parent_names}


def get_catalogue_usage(project: Project, classes: ClassOverview) -> list[CatalogueUsage]:
    """Return each catalogue name, in order, with the classes that have it or are offered it."""
    usages = {
        get_name_key(entry.name): CatalogueUsage(entry.name, entry.description, [], [])
        for entry in project.namer.entries
    }
    for summary in classes.summaries.values():
        if summary.name and (usage := usages.get(get_name_key(summary.name))):
            usage.classes.append(summary.id)
    for class_id, names in get_name_suggestions(project, classes).items():
        if usage := usages.get(get_name_key(names[0])):
            usage.suggested_for.append(class_id)
    return list(usages.values())


def _get_suggestions(project: Project, classes: ClassOverview) -> Suggestions:
    catalogue = project.namer.get_embedded_catalogue()
    if catalogue is None:
        return NO_SUGGESTIONS
    cached = _cache.get(classes)
    if cached is None or cached[0] != catalogue.key:
        cached = (catalogue.key, _compute_suggestions(project, classes, catalogue))
        _cache[classes] = cached
    return cached[1]


def _compute_suggestions(
    project: Project, classes: ClassOverview, catalogue: EmbeddedCatalogue
) -> Suggestions:
    summaries = list(classes.summaries.values())
    is_named = np.array([bool(summary.name) for summary in summaries], bool)
    features = project.pool.get_features()
    # The catalogue changes when the pool switches to its final features.
    if is_named.all() or project.namer.get_embedded_catalogue() is not catalogue:
        return NO_SUGGESTIONS
    means = compute_class_means(project, classes, project.pool.identity)
    names = [entry.name for entry in catalogue.entries]
    used_keys = {get_name_key(summary.name) for summary in summaries if summary.name}
    used_indices = [index for index, name in enumerate(names) if get_name_key(name) in used_keys]
    scores = project.namer.compute_scores(catalogue, means, features)
    sizes = np.array([summary.size for summary in summaries])
    rankings = suggest_names(scores, sizes, is_named, used_indices)
    is_confident = find_confident_matches(scores, sizes)
    is_confident[:, used_indices] = False
    suggestions = Suggestions({}, set())
    for summary, indices, is_confident_name in zip(summaries, rankings, is_confident, strict=True):
        if indices:
            suggestions.names[summary.id] = [names[index] for index in indices]
            if is_confident_name[indices[0]]:
                suggestions.confident_ids.add(summary.id)
    return suggestions


def find_confident_matches(scores: Float32Array, sizes: IndexArray) -> BoolArray:
    """Return the (classes, names) mask of the probable names that no other class matches better.

    `scores` are the (classes, names) log odds, and `sizes` the (classes,) numbers of images. A
    tiny class is never confident, and takes no name away from a larger one.
    """
    probabilities = softmax(np.pad(scores, ((0, 0), (0, 1))), axis=1)[:, :-1]  # last: "no name"
    is_large = sizes[:, None] > MAX_TINY_CLASS_SIZE
    is_best_class = scores == np.where(is_large, scores, -np.inf).max(axis=0)
    return np.asarray(is_large & is_best_class & (probabilities >= MIN_CONFIDENT_PROBABILITY))
