from types import SimpleNamespace

import pytest

from ml_backend.errors import BfalError
from ml_backend.studio.class_tags import find_class_tag, get_consensus_label, parse_class_tags

KIND = '<Choices name="kind" toName="photo"><Choice value="cat"/><Choice value="dog"/></Choices>'
TREE = """<Choice value="Animal" alias="a">
  <Choice value="Kangaroo" alias="c03"/><Choice value="Other"/>
</Choice><Choice value="Plant"><Choice value="Other"/></Choice>"""


def make_template(*controls):
    return f'<View><Image name="photo" value="$image"/>{"".join(controls)}</View>'


[TAG] = parse_class_tags(make_template(KIND))


def make_annotation(*names, **fields):
    return {"result": [{"from_name": "kind", "value": {"choices": list(names)}}], **fields}


@pytest.mark.parametrize(
    ("annotations", "label"),
    [
        ([make_annotation("cat"), make_annotation("dog"), make_annotation("cat")], "cat"),
        ([make_annotation("cat"), make_annotation("dog")], None),
        (
            [
                make_annotation("cat"),
                make_annotation("cat"),
                make_annotation("dog", ground_truth=True),
            ],
            "dog",
        ),
        ([make_annotation("cat", was_cancelled=True), {"result": None}, {"result": [1]}], None),
        ([make_annotation("cat", "dog")], None),
        ([{"result": TAG.make_result("cat"), "lead_time": None}], None),
        ([{"result": TAG.make_result("cat"), "lead_time": 2.5}], "cat"),
    ],
)
def test_the_label_is_the_annotators_consensus(annotations, label):
    assert get_consensus_label({"annotations": annotations}, TAG) == label


def test_a_name_that_the_template_lacks_is_not_predicted():
    assert TAG.make_result("bird") is None


def test_a_class_is_predicted_as_the_choice_that_differs_only_in_case():
    assert TAG.make_result("Cat") == TAG.make_result("cat")


def test_a_choice_is_named_by_its_displayed_value_and_is_stored_as_its_alias():
    [tag] = parse_class_tags(make_template(KIND.replace('"cat"', '"Kangaroo" alias="c03"')))
    assert get_consensus_label({"annotations": [make_annotation("c03")]}, tag) == "Kangaroo"
    assert (
        tag.make_result("Kangaroo")[0]["value"]
        == tag.make_result("c03")[0]["value"]
        == {"choices": ["c03"]}
    )
    assert tag.signature != TAG.signature == "kind"


@pytest.mark.parametrize(
    ("kind", "attributes", "field"),
    [("Taxonomy", "", "taxonomy"), ("Choices", 'allowNested="true"', "choices")],
)
def test_a_taxonomy_is_read_as_leaves_and_written_as_branches(kind, attributes, field):
    [tag] = parse_class_tags(
        make_template(f'<{kind} name="kind" toName="photo" {attributes}>{TREE}</{kind}>')
    )

    def read_label(*branches):
        result = [{"from_name": "kind", "value": {field: list(branches)}}]
        return get_consensus_label({"annotations": [{"result": result}]}, tag)

    leaves = {"Kangaroo": ["a", "c03"], "Animal / Other": ["a", "Other"]}
    for name, branch in (leaves | {"Plant / Other": ["Plant", "Other"]}).items():
        assert read_label(branch) == read_label(branch[:1], branch) == name
        assert tag.make_result(name)[0]["value"] == {field: [branch]}
    assert (
        read_label(["a"])
        is read_label(*leaves.values())
        is read_label([])
        is read_label([{}])
        is None
    )


def test_two_choices_tags_require_label_tag():
    of_boxes = KIND.replace('"kind"', '"box" perRegion="true"')
    config = make_template(KIND, KIND.replace("kind", "quality"), of_boxes)
    studio = SimpleNamespace(get_label_config=lambda _: config)
    with pytest.raises(BfalError, match="set label_tag to one of kind, quality, none"):
        find_class_tag(studio, 1)
    assert find_class_tag(studio, 1, "kind") == TAG
    assert find_class_tag(studio, 1, "none") is None


def test_a_control_on_another_image_is_ignored():
    choices = '<Choices name="{0}_class" toName="{0}"><Choice value="Cat"/></Choices>'
    sides = (f'<Image name="{side}" value="${side}"/>{choices.format(side)}' for side in "ab")
    (tag,) = parse_class_tags(f"<View>{''.join(sides)}</View>", "b")
    assert (tag.name, tag.to_name) == ("b_class", "b")


def test_a_per_item_choice_belongs_to_its_image():
    template = """<View><Image name="photos" valueList="$photos"/>
    <Choices name="kind" toName="photos" perItem="true"><Choice value="Cat"/><Choice value="Dog"/>
    </Choices></View>"""
    first, second, third = (parse_class_tags(template, f"photos[{i}]")[0] for i in range(3))
    result = first.make_result("Cat") + second.make_result("Dog")
    assert [item["item_index"] for item in result] == [0, 1]
    task = {"annotations": [{"result": result, "lead_time": 1}]}
    assert [get_consensus_label(task, tag) for tag in (first, second, third)] == [
        "Cat",
        "Dog",
        None,
    ]
