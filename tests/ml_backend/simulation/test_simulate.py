import csv

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from ml_backend.cli.main import build_app
from ml_backend.errors import BfalError

TRUTH = np.arange(60) % 3
FEATURES = 5 * np.eye(3)[TRUTH] + np.random.default_rng(0).normal(size=(60, 3)) / 5


def run_simulate(data, *flags):
    output = data.parent / "out"
    arguments = ["simulate", str(data), "--answers=30", "--seeds=2", f"--output={output}", *flags]
    result = CliRunner().invoke(build_app(), arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    with (output / "curves.csv").open(newline="") as file:
        return result.stdout, list(csv.DictReader(file))


def write_pool(directory, **arrays):
    np.savez(directory / "pool.npz", **arrays)
    return directory / "pool.npz"


def test_a_feature_file_gives_a_table_and_a_plot(tmp_path):
    data = write_pool(tmp_path, features=FEATURES, labels=np.array(["a", "b", "c"])[TRUTH])
    flags = "--strategy=voi, Paper", "--strategy=gbs", "--feedback=yes-no,pick", "--error-rate=0"
    printed, rows = run_simulate(
        data, *flags, "--kernel=linear", "--in-flight=2", "--lookalike-errors"
    )
    assert "60 images in 3 classes, simulated annotator" in printed
    last = {(row["strategy"], row["feedback"], row["seed"]): row for row in rows}
    assert len(last) == 3 * 2 * 2
    assert {row["accuracy"] for row in last.values()} == {"1.0"}
    assert last["paper", "yes-no", "0"]["seconds"] == "48.0"
    assert Image.open(tmp_path / "out" / "curves.png").format == "PNG"


def test_the_keys_x_and_y_give_the_same_result(tmp_path):
    expected = run_simulate(write_pool(tmp_path, features=FEATURES, labels=TRUTH))
    assert run_simulate(write_pool(tmp_path, X=FEATURES, y=TRUTH[:, None] + 1.0)) == expected


def test_a_directory_is_embedded_and_labelled_by_its_subdirectories(tmp_path, caplog):
    photos = tmp_path / "photos"
    for color in ("red", "green", "blue"):
        (photos / color).mkdir(parents=True)
        for i in range(5):
            Image.new("RGB", (20, 20 + i), color).save(photos / color / f"{i} & #.png")
    (photos / "red" / "broken.jpg").write_bytes(b"no picture")
    Image.new("RGB", (20, 20)).save(photos / "loose.png")
    printed, rows = run_simulate(photos, "--model=pixels", "--strategy=bvsb", "--error-rate=0")
    assert "15 images in 3 classes" in printed
    assert rows[-1]["accuracy"] == "1.0"
    assert "red/broken.jpg" in caplog.text
    assert "1 images that are in no subfolder" in caplog.text


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"features": FEATURES}, "must hold `features` and `labels`"),
        ({"X": FEATURES, "y": TRUTH[:5]}, "60 rows, but labels of shape"),
        ({"X": FEATURES * np.nan, "y": TRUTH}, "NaN or infinity in row 0"),
        ({"X": FEATURES, "y": TRUTH * np.nan}, "no label for row 0"),
        ({"X": FEATURES, "y": TRUTH * 0}, "two or more classes"),
        ({"X": FEATURES, "y": TRUTH.astype(object)}, "numbers or str"),
    ],
)
def test_an_invalid_file_is_refused_with_its_cause(tmp_path, arrays, message):
    with pytest.raises(BfalError, match=message):
        run_simulate(write_pool(tmp_path, **arrays))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--strategy=best"], "strategy must be one of voi"),
        (["--feedback=maybe"], "feedback must be one of yes-no, pick"),
        (["--index=tree"], "index must be one of"),
        (["--error-rate=5"], "from 0 to 1"),
        (["--kernel=precomputed"], "in Python"),
        (["--subsample=0"], "subsample must be 1 or more"),
        (["--strategy=voi", "--subsample=9"], "do nothing for voi"),
    ],
)
def test_an_invalid_flag_is_refused_with_its_cause(tmp_path, flags, message):
    with pytest.raises(BfalError, match=message):
        run_simulate(write_pool(tmp_path, X=FEATURES, y=TRUTH), *flags)


def test_invalid_paths_are_refused_with_their_cause(tmp_path):
    with pytest.raises(BfalError, match="there is no file or folder"):
        run_simulate(tmp_path / "missing")
    (tmp_path / "out").write_text("a file")
    with pytest.raises(BfalError, match=r"neither a folder of images nor a \.npz"):
        run_simulate(tmp_path / "out")
    with pytest.raises(BfalError, match="cannot write to the folder"):
        run_simulate(write_pool(tmp_path, X=FEATURES, y=TRUTH))
    Image.new("RGB", (20, 20)).save(tmp_path / "loose.png")
    with pytest.raises(BfalError, match="must have a subfolder"):
        run_simulate(tmp_path)


def test_mixed_pages_get_as_much_time_as_pairs(tmp_path):
    random = np.random.default_rng(0)
    truth = np.arange(400) % 5
    data = write_pool(tmp_path, X=np.eye(5)[truth] + random.normal(0, 0.4, (400, 5)), y=truth)
    printed, rows = run_simulate(data, "--pages=mixed", "--tile-seconds=0.3")
    assert "0.3 s a tile" in printed
    last = {row["feedback"]: row for row in rows}
    assert last.keys() == {"yes-no", "mixed"}
    assert last["yes-no"]["seconds"] == last["mixed"]["seconds"] == "67.5"
    assert int(last["mixed"]["answers"]) > int(last["yes-no"]["answers"]) == 30
