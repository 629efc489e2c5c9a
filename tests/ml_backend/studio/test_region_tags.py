import pytest
from label_studio_sdk.label_interface import LabelInterface

from ml_backend.errors import BfalError
from ml_backend.export.template import add_region_labels
from ml_backend.pool.region_merging import merge_task_regions
from ml_backend.studio.class_tags import has_region_tags, parse_region_tags
from ml_backend.studio.templates import ImageTags
from tests.regions import make_annotation, make_box

LABELLED = '<RectangleLabels name="box" toName="image"><Label value="Object"/></RectangleLabels>'
BARE = '<Rectangle name="box" toName="image"/>'
TWO = '<Choice value="A"/><Choice value="B"/>'
CHOICES = f'<Choices name="kind" toName="image" perRegion="true">{TWO}</Choices>'


def make_template(controls):
    return f'<View><Image name="image" value="$image"/>{controls}</View>'


@pytest.mark.parametrize(
    ("controls", "class_tag"),
    [
        (LABELLED, "box"),
        (LABELLED + CHOICES, "kind"),
        (LABELLED + CHOICES.replace(' perRegion="true"', ""), "box"),
        (BARE + '<Labels name="kind" toName="image"><Label value="A"/></Labels>', "kind"),
        (BARE + CHOICES.replace("Choices", "Taxonomy"), "kind"),
        (BARE, "bfal_class"),
    ],
)
def test_a_class_is_written_where_it_is_read(controls, class_tag):
    name = 'Tom & "Jerry"'
    template = add_region_labels(
        make_template(controls), parse_region_tags(make_template(controls)), [name]
    )
    tags = parse_region_tags(template)
    region = make_box("r", 1, 2, 3, 4, "Object")
    region["type"] = "rectangle" if BARE in controls else "rectanglelabels"
    (merged,) = merge_task_regions({"annotations": [make_annotation(1, region)]}, ImageTags())
    written = tags.build_results("r", merged.result, name)
    assert written[-1]["from_name"] == class_tag
    assert LabelInterface(template).validate_prediction({"result": written, "score": 1})
    (read_back,) = merge_task_regions({"predictions": [make_annotation(2, *written)]}, ImageTags())
    assert (
        read_back.id,
        read_back.shape,
        tags.read_class_name("box", *read_back.predicted_labels),
    ) == (
        "r",
        merged.shape,
        name,
    )
    assert add_region_labels(template, tags, [name]) == template


def test_the_tag_can_be_named():
    assert (
        parse_region_tags(make_template(LABELLED + CHOICES), "box").class_tags["box"].name == "box"
    )
    with pytest.raises(BfalError, match="one of box, kind, none"):
        parse_region_tags(make_template(LABELLED + CHOICES), "sort")
    assert not has_region_tags(make_template(CHOICES))


def test_only_the_controls_of_the_pools_image_count():
    other = LABELLED.replace('"box"', '"map_box"').replace('"image"', '"map"')
    template = make_template(f'<Image name="map" value="$map"/>{LABELLED}{other}')
    assert list(parse_region_tags(template, image_field="map").class_tags) == ["map_box"]
