import pytest

from ml_backend.cli.output import format_holdout_score, format_queued_checks


@pytest.mark.parametrize(("checked_count", "has_caveat"), [(0, False), (9, True), (30, False)])
def test_a_partly_checked_split_is_marked_as_no_random_sample(checked_count, has_caveat):
    score = {"images": 30, "accuracy": 0.9, "checked_images": checked_count, "checked_accuracy": 1}
    line = format_holdout_score("test", score)
    assert line.startswith("Accuracy on 30 held-out test images: 90.0%")
    assert ("not a random sample" in line) == has_caveat


@pytest.mark.parametrize(
    ("image_count", "prefix"), [(0, "No image "), (1, "Queued 1 image "), (2, "Queued 2 images ")]
)
def test_queued_checks_are_counted_and_name_the_next_step(image_count, prefix):
    line = format_queued_checks(image_count)
    assert line.startswith(prefix)
    assert "export with --checked" in line
