from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ml_backend.pool.region_merging import merge_task_regions
from ml_backend.studio.class_tags import RegionTags
from ml_backend.studio.predictions import FILE_VERSION, MODEL_VERSION
from ml_backend.studio.templates import ImageTags
from tests.regions import make_annotation, make_box


class EditedTask:
    """A task that changes as it does in Label Studio. Each box is 8% wide, and given by its x."""

    def __init__(self):
        self.task = {"annotations": [], "predictions": []}
        self.clock = 0
        self.bfal_prediction = None

    def add_source(self, kind, results, **fields):
        time = self.advance_clock()
        source = make_annotation(self.clock, *results, created_at=time, updated_at=time, **fields)
        self.task[kind].append(source)
        return source

    def add_prediction(self, version="detector", **boxes):
        return self.add_source("predictions", make_boxes(boxes), model_version=version)

    def add_annotation(self, **boxes):
        return self.add_source("annotations", make_boxes(boxes))

    def submit_copy(self, parent, user=1, **changes):
        """Submit a copy of `parent`. A change is an x, (x, label), or None to delete the box."""
        is_prediction = "model_version" in parent
        results = [
            {key: value for key, value in result.items() if key != "by_bfal"}
            | ({"origin": "prediction"} if is_prediction else {})
            for result in parent["result"]
        ]
        link = {"parent_prediction" if is_prediction else "parent_annotation": parent["id"]}
        annotation = self.add_source("annotations", results, completed_by=user, **link)
        return self.update_annotation(annotation, **changes)

    def update_annotation(self, annotation, **changes):
        results = {result["id"]: result for result in annotation["result"]}
        for box in make_boxes({id: x for id, x in changes.items() if x is not None}):
            results[box["id"]] = results.get(box["id"], {}) | box
        annotation["result"] = [r for id, r in results.items() if changes.get(id, 0) is not None]
        annotation["updated_at"] = self.advance_clock()
        return annotation

    def write_back(self):
        results = [RegionTags.build_unlabeled_result(r.id, r.result) for r in self.merge_regions()]
        if self.bfal_prediction is None:
            self.bfal_prediction = self.add_source("predictions", [], model_version=MODEL_VERSION)
        self.bfal_prediction |= {"result": results, "updated_at": self.advance_clock()}
        return self.bfal_prediction

    def advance_clock(self):
        self.clock += 1
        return datetime.fromtimestamp(self.clock, UTC).isoformat()

    def merge_regions(self):
        return merge_task_regions(self.task, ImageTags())

    def get_boxes(self):
        return {region.id: region.result["value"]["x"] for region in self.merge_regions()}

    def get_labels(self):
        regions = self.merge_regions()
        return {r.id: [labels["box"] for labels in r.human_labels if labels] for r in regions}


def make_boxes(boxes):
    specs = {id: spec if isinstance(spec, tuple) else (spec, None) for id, spec in boxes.items()}
    return [make_box(id, x, 10, 8, 8, label) for id, (x, label) in specs.items()]


@pytest.fixture
def task():
    return EditedTask()


@pytest.mark.parametrize(("parent_id", "expected"), [(None, {"a": 50, "b": 20}), (1, {"a": 50})])
def test_an_annotation_replaces_the_prediction_that_it_started_from(task, parent_id, expected):
    task.add_prediction(a=0, b=20)
    task.add_annotation(a=50)["parent_prediction"] = parent_id
    assert task.get_boxes() == expected


@pytest.mark.parametrize("add_boxes", [EditedTask.add_prediction, EditedTask.add_annotation])
def test_corrections_to_bfals_prediction_hold(task, add_boxes):
    add_boxes(task, a=0, b=20, c=40)
    annotation = task.submit_copy(task.write_back(), a=60, b=None, d=80)
    expected = {"a": 60, "c": 40, "d": 80}
    assert task.get_boxes() == expected
    task.write_back()
    assert task.get_boxes() == expected
    task.update_annotation(annotation, c=None)
    assert task.get_boxes() == {"a": 60, "d": 80}
    # Label Studio clears the link when the prediction is deleted.
    task.task["predictions"].remove(task.bfal_prediction)
    annotation["parent_prediction"] = None
    assert task.get_boxes() == {"a": 60, "d": 80}


def test_all_boxes_can_be_deleted(task):
    task.add_prediction(a=0)
    task.submit_copy(task.write_back(), a=None)
    assert task.get_boxes() == {}
    task.write_back()
    assert task.get_boxes() == {}


def test_a_duplicate_of_an_annotation_replaces_it(task):
    original = task.add_annotation(a=(0, "Cat"), b=20)
    task.submit_copy(original, user=2, a=(50, "Dog"), b=None)
    assert task.get_boxes() == {"a": 50}
    assert task.get_labels() == {"a": ["Dog"]}


def test_a_later_edit_of_the_original_holds_over_its_copy(task):
    original = task.add_annotation(a=0, b=20)
    task.submit_copy(task.write_back(), c=40)
    task.update_annotation(original, a=60, b=None)
    assert task.get_boxes() == {"a": 60, "c": 40}


@pytest.mark.parametrize("starts_from_bfal", [False, True])
def test_a_box_that_an_annotator_never_saw_is_kept(task, starts_from_bfal):
    prediction = task.add_prediction(a=0)
    parent = task.write_back() if starts_from_bfal else prediction
    task.submit_copy(parent, user=1, b=20)
    task.submit_copy(parent, user=2, c=40)
    task.add_prediction("newer detector", a=60)
    expected = {"a": 0, "b": 20, "c": 40, "a+": 60}
    assert task.get_boxes() == expected
    task.write_back()
    assert task.get_boxes() == expected


def test_a_second_detector_does_not_restore_a_deleted_box(task):
    task.submit_copy(task.add_prediction(a=0, b=20), b=None)
    task.add_prediction("newer detector", x=0, y=20)
    assert task.get_boxes() == {"a": 0}


def test_annotators_who_start_from_one_prediction_each_have_a_vote(task):
    prediction = task.add_prediction(FILE_VERSION, a=(0, "Emu"))
    assert task.get_labels() == {"a": ["Emu"]}
    for user, label in enumerate(["Cat", "Cat", "Dog"]):
        task.submit_copy(prediction, user, a=(0, label))
    assert task.get_labels() == {"a": ["Cat", "Cat", "Dog"]}


def test_unrelated_annotations_may_use_the_same_ids(task):
    task.add_annotation(a=0)
    task.add_annotation(a=50)
    assert task.get_boxes() == {"a": 0, "a+": 50}


def test_a_track_id_survives_a_correction(task):
    task.add_prediction(a=0)["result"][0]["meta"] = {"track_id": 7, "text": ["note"]}
    task.add_annotation(drawn=1)
    (region,) = task.merge_regions()
    assert (region.id, region.result["meta"]) == ("drawn", {"track_id": "7"})


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.booleans(), st.lists(st.tuples(st.sampled_from("abcd"), st.booleans(), st.booleans())))
def test_the_latest_of_any_series_of_corrections_holds(is_hand_drawn, steps):
    task = EditedTask()
    expected = {"a": 0, "b": 10}
    (task.add_annotation if is_hand_drawn else task.add_prediction)(**expected)
    annotation = None
    for step, (box_id, is_deletion, is_update) in enumerate(steps[:7]):
        if box_id not in expected:
            box_id = f"new{step}"
        change = {box_id: None if is_deletion else 20 + 10 * step}
        parent = task.write_back()
        assert task.get_boxes() == expected
        if is_update and annotation:
            task.update_annotation(annotation, **change)
        else:
            annotation = task.submit_copy(parent, **change)
        expected = {id: x for id, x in (expected | change).items() if x is not None}
        assert task.get_boxes() == expected


@pytest.mark.parametrize(
    ("images", "image_field", "expected"),
    [
        ('<Image name="image" valueList="$photos"/>', "photos[0]", ["first", "default"]),
        ('<Image name="image" valueList="$photos"/>', "photos[1]", ["second"]),
        ('<Image name="image" value="$a"/><Image name="other" value="$b"/>', "b", ["other"]),
        ('<Image name="image" value="$a"/><Image name="other" value="$b"/>', "c", []),
    ],
)
def test_only_the_regions_of_the_pools_image_count(images, image_field, expected):
    positions = {"first": 0, "second": 20, "default": 40, "other": 60}
    first, second, default, other = make_boxes(positions)
    results = [first | {"item_index": 0}, second | {"item_index": 1}, default]
    task = {"annotations": [make_annotation(1, *results, other | {"to_name": "other"})]}
    regions = merge_task_regions(
        task, ImageTags.from_template(f"<View>{images}</View>", image_field)
    )
    assert [region.id for region in regions] == expected
    assert all(region.result["item_index"] == 1 for region in regions if region.id == "second")
