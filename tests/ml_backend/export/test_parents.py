"""Parent classes: from the admin and from users' files, to exports, and back."""

import io
import json
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ml_backend.errors import BfalError
from ml_backend.export.model import ImageClassifier
from ml_backend.export.template import add_class_choices
from ml_backend.pool.class_catalogue import read_catalogue
from ml_backend.pool.labels import parse_label_file
from ml_backend.store.backup import restore_backup, write_backup
from ml_backend.studio.class_tags import parse_class_tags
from tests.e2e.helpers import wait_until
from tests.offline import serve_offline, serve_patterns

PARENT = '=grasses <"&>'
EXPECTED_PARENTS = {"rye": PARENT, "class 2": PARENT}
ROUTES = {
    "labels.csv": "export",
    "labels.jsonl": "export?format=jsonl",
    "tasks.json": "export?format=label-studio",
    "template.xml": "export/template",
    "features.npz": "export?format=features",
}
IMAGE_TEMPLATE = '<View><Image name="photo" value="$image"/>{}</View>'
TAXONOMY = """<Taxonomy name="kind" toName="photo">
  <Choice value="grasses" alias="g"><Choice value="rye"/></Choice><Choice value="moss"/>
</Taxonomy>"""


def get_parents(api):
    return [entry["parent_name"] for entry in api.request_json("GET", "classes")]


def read_catalogue_parents(path):
    return {entry.name: entry.parent for entry in read_catalogue(path) if entry.parent}


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    directory = tmp_path_factory.mktemp("exports")
    with serve_patterns(directory, each=4) as api:
        api.request_json("PATCH", "classes/1", name="rye")
        api.get("export/model")  # A cached model must not outlive the next edit.
        before = api.get_table()
        api.request_json("POST", "parents", classes=[1, 2], name=PARENT)
        after = api.get_table()
        assert [row.pop("parent_name") for row in after[:3]] == [f"'{PARENT}"] * 2 + [""]
        assert after[:3] == before[:3] and list(after[3]).index("parent_name") == 6
        for name, route in ROUTES.items():
            (directory / name).write_bytes(api.get(route).content)
        zipfile.ZipFile(io.BytesIO(api.get("export/model").content)).extractall(directory)
    return directory


@pytest.mark.parametrize("name", ["labels.csv", "labels.jsonl", "tasks.json"])
def test_exported_labels_are_imported_with_their_parents(exports, name):
    assert parse_label_file(exports / name).parents == {"rye": PARENT, "(unnamed) class 2": PARENT}


@pytest.mark.parametrize("name", ["labels.csv", "template.xml", "model.json"])
def test_an_export_is_a_catalogue_with_parents(exports, name):
    assert read_catalogue_parents(exports / name)["rye"] == PARENT


def test_an_exported_model_predicts_parents(exports):
    arrays = np.load(exports / "features.npz")
    predictions = ImageClassifier.load(exports).predict_features(arrays["features"][:3])
    assert [prediction.parent_name for prediction in predictions] == [PARENT, PARENT, None]
    assert arrays["parent_name"][:3].tolist() == [PARENT, PARENT, ""]


def test_imported_parents_follow_edits_and_survive_a_restore(exports, tmp_path):
    with serve_patterns(tmp_path, each=4, labels=exports / "labels.csv") as api:
        wait_until("the parents", lambda: get_parents(api) == [PARENT, PARENT, None])
        api.request_json("PATCH", "classes/1", name="renamed")
        removal = api.request_json("POST", "parents", classes=[2], name="")
        api.request_json("POST", "parents", classes=[3], name=PARENT.upper())
        assert api.post("parents", json={"classes": [3], "name": PARENT}).status_code == 409
        assert api.request_json("GET", "parents") == [
            {"name": PARENT, "classes": [1, 3], "size": 8}
        ]
        write_backup(tmp_path / "data", tmp_path / "backup.zip")
        api.request_json("POST", "parents", classes=[1, 2, 3], name="later")
    restore_backup(tmp_path / "backup.zip", tmp_path / "data")
    with serve_offline(tmp_path / "data", tmp_path / "files", labels=exports / "labels.csv") as api:
        assert get_parents(api) == [PARENT, None, PARENT]
        api.request_json("POST", f"edits/{removal['id']}/undo")
        assert get_parents(api) == [PARENT] * 3


def test_a_merged_class_keeps_a_parent_and_a_split_is_undone_with_its_parent(tmp_path):
    with serve_patterns(tmp_path, each=4) as api:
        api.request_json("POST", "parents", classes=[2], name="grasses")
        api.request_json("POST", "classes/1/merge", other=2)
        assert get_parents(api) == ["grasses", None]
        split = api.request_json("POST", "classes", images=[12])
        api.request_json("POST", "parents", classes=[split["class_id"]], name="mosses")
        assert api.post(f"edits/{split['id']}/undo").status_code == 409


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("classes.csv", "Name;Parent\nrye;grasses\nRye;Grasses\nmoss;NA\n"),
        ("classes.xml", IMAGE_TEMPLATE.format(TAXONOMY)),
        ("data.yaml", "names: [rye, moss]\nsupercategories: {rye: grasses}"),
        (
            "coco.json",
            json.dumps(
                {
                    "categories": [
                        {"name": "rye", "supercategory": "grasses"},
                        {"name": "moss", "supercategory": "moss"},
                    ]
                }
            ),
        ),
    ],
)
def test_a_catalogue_gives_parents(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert read_catalogue_parents(tmp_path / name) == {"rye": "grasses"}


def test_two_parents_for_one_name_are_an_error(tmp_path):
    (tmp_path / "classes.csv").write_text("name,parent\nrye,grasses\nrye,mosses")
    with pytest.raises(BfalError, match="line 3: 'rye' has the parent 'grasses'"):
        read_catalogue(tmp_path / "classes.csv")


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.sampled_from(["", TAXONOMY]),
    st.dictionaries(
        st.sampled_from(["oat", "$fern", "<a/>", "weeds"]),
        st.sampled_from(["grasses", "$new", "moss", "weeds"]),
        min_size=1,
    ),
)
def test_new_choices_are_nested_unless_their_parent_is_a_class(control, parents):
    template = IMAGE_TEMPLATE.format(control)
    [tag] = parse_class_tags(template) or [None]
    [extended] = parse_class_tags(add_class_choices(template, tag, list(parents), parents))
    class_names = {*parents, *(["rye", "moss"] if tag else [])}
    for name in class_names:
        [branch] = extended.make_result(name)[0]["value"]["taxonomy"]
        assert extended.get_class_name(branch) == name
    nested = {name: parent for name, parent in parents.items() if parent not in class_names}
    assert extended.parents == nested | (tag.parents if tag else {})
