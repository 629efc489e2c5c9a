from dataclasses import replace

import numpy as np
import pytest
from rich.progress import Progress

from ml_backend.cli.main import build_app
from ml_backend.embedding import PIXELS, find_model
from ml_backend.embedding.encoder import FIRST_WEIGHT
from ml_backend.embedding.folder import embed_files, embed_folder
from ml_backend.errors import BfalError
from ml_backend.pool.own_features import read_own_features
from tests.images import decode_image_number, encode_numbered_image
from tests.models import make_tiny_siglip

NAMES = [f"å b/{number:02}#?.png" for number in range(40)]


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "photos" / "å b").mkdir(parents=True)
    for number, name in enumerate(NAMES):
        (tmp_path / "photos" / name).write_bytes(encode_numbered_image(number))
    (tmp_path / "photos" / "broken.jpg").write_text("no picture")
    return tmp_path / "photos"


def run_embed_command(*arguments):
    build_app()(["embed", *map(str, arguments), "--model", PIXELS], standalone_mode=False)


def test_the_command_writes_what_the_option_features_reads(photos, tmp_path, capsys):
    run_embed_command(photos, "--output", tmp_path / "out.npz")
    features, names, _ = read_own_features(tmp_path / "out.npz")
    assert (names, list(map(decode_image_number, features))) == (NAMES, list(range(40)))
    assert "'broken.jpg': it is not an image" in capsys.readouterr().out


def test_bad_arguments_are_refused_before_any_work(photos, tmp_path):
    for arguments, message in [
        ([photos], "go together"),
        ([photos, "--output", tmp_path / "out.csv"], r"ends in \.npz"),
        ([photos, "--output", tmp_path / "no" / "out.npz"], "cannot write"),
        ([tmp_path / "nowhere", "--output", tmp_path / "out.npz"], "not a folder"),
    ]:
        with pytest.raises(BfalError, match=message):
            run_embed_command(*arguments)


def test_two_models_are_joined(photos, tmp_path, own_cache):
    alone = embed_folder(photos, PIXELS)
    both = replace(find_model(PIXELS), second=make_tiny_siglip(tmp_path / "model"))
    joined = embed_files(photos, NAMES[:3], both, Progress(disable=True)).features
    first = alone.features[:3]
    lengths = np.linalg.norm(alone.features[:3], axis=1)[:, None]
    assert list(alone.unreadable) == ["broken.jpg"]
    assert np.allclose(joined[:, : first.shape[1]], FIRST_WEIGHT * first / lengths)
    assert np.allclose(np.linalg.norm(joined[:, first.shape[1] :], axis=1), 1)
