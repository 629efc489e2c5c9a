"""Settings and options, from flags, the environment and Label Studio's extra parameters."""

import re
from dataclasses import fields
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from ml_backend.cli.flags import PANELS, add_flags
from ml_backend.errors import BfalError
from ml_backend.pool.options import build_pool
from ml_backend.settings import (
    Options,
    Settings,
    build_extra_params,
    get_environment_variable,
    parse_extra_params,
)
from tests.commands import run_bfal
from tests.ml_backend.pool.fake_studio import FakeStudio

COSTS = '{"wolf": {"dog": 10}}'


@pytest.fixture
def settings(tmp_path):
    return Settings(data_dir=tmp_path / "data")


def load_from_flags(*flags):
    loaded = []
    app = typer.Typer()
    app.command()(add_flags(Options)(lambda options: loaded.append(options)))
    CliRunner().invoke(app, flags, catch_exceptions=False)
    return loaded[0]


def test_the_help_of_up_has_every_flag_in_a_section_and_the_papers_last():
    _, default_section, *sections = run_bfal("up", "--help").output.split("╭─ ")[1:]
    assert re.findall(r"--[\w-]+", default_section) == ["--help"]
    assert [section.partition(" ─")[0] for section in sections] == list(PANELS)
    assert "--strategy" in sections[-1]


def test_flags_environment_and_extra_parameters_mean_the_same(settings, monkeypatch):
    expected = Options(budget=7, new_classes=False, costs={"wolf": {"dog": 10.0}})
    assert load_from_flags("--budget", "7", "--no-new-classes", "--costs", COSTS) == expected
    assert parse_extra_params(settings, build_extra_params(settings, 3, expected)) == (3, expected)
    for name, value in {"BUDGET": "7", "NEW_CLASSES": "false", "COSTS": COSTS}.items():
        monkeypatch.setenv(f"BFAL_{name}", value)
    assert Options.load() == load_from_flags() == expected
    assert parse_extra_params(settings, {"source_project": "3", "budget": 0})[1].budget == 0


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"source_project": None}, "name the project with the images"),
        ({"source_project": True}, "name the project with the images"),
        ({"stratgy": "voi"}, "no option 'stratgy': try strategy"),
        ({"cls": 1}, "no option 'cls'"),
        ({"strategy": "best"}, "strategy must be one of .*voi.*, not 'best'"),
        ({"subsample": 50}, "options of the other strategies, not of voi"),
        ({"strategy": "paper", "kernel": "precomputed"}, "kernel must be rbf"),
        ({"queue_depth": 0}, "queue_depth must be from 1 to 500, not 0"),
        ({"budget": "many"}, "budget: .*integer.*, not 'many'"),
        ({"answer_cost": "nan"}, "answer_cost must be from"),
        ({"costs": "{"}, "costs: not valid JSON"),
        ({"costs": {"a": {"b": -1}}}, "'a' as 'b' must be 0 or more"),
        ({"costs": {"a": 2}}, "costs.a: "),
        ({"labels": "/data/labels.csv"}, "labels must name a file in the data directory"),
        ({"features": "../secrets.json"}, "features must name a file in the data directory"),
        ({"labels": "a\0b"}, "labels must name a file in the data directory"),
    ],
)
def test_an_error_names_the_invalid_extra_parameter(settings, params, message):
    with pytest.raises(BfalError, match=message):
        parse_extra_params(settings, {"source_project": 1} | params)


def test_a_file_reaches_the_server_without_its_path_reaching_label_studio(settings, tmp_path):
    (file := tmp_path / "labels.csv").touch()
    params = build_extra_params(settings, 1, Options(labels=file))
    assert "/" not in params["labels"]
    assert parse_extra_params(settings, params)[1].labels == file
    with pytest.raises(BfalError, match="there is no file"):
        build_extra_params(settings, 1, Options(labels=tmp_path / "other.csv"))


def test_secrets_are_not_shown_and_must_differ():
    assert "hunter2" not in repr(Settings(studio_token="hunter2", api_token="hunter2"))
    with pytest.raises(BfalError, match="must differ"):
        Settings.load(api_token="same", webhook_secret="same")


def test_the_docs_list_every_setting_as_it_is_defined():
    page = (Path(__file__).parents[2] / "docs" / "options.md").read_text()
    listed = re.findall(r"^\| `(\w+)` \| `([A-Z_]+)` \| (.*?) ?\| (.*) \|$", page, re.MULTILINE)

    def format_default(spec):
        if spec.name == "data_dir":  # differs between systems
            return "see below"
        return "" if spec.default in (None, "") else f"`{str(spec.default).lower()}`"

    specs = (*fields(Settings), *fields(Options))
    assert listed == [
        (s.name, get_environment_variable(s), format_default(s), s.metadata["help"]) for s in specs
    ]


def test_only_the_operator_can_choose_a_directory_or_hub_model(tmp_path):
    settings = Settings(tmp_path / "data")
    (tmp_path / "model").mkdir()
    for model in (str(tmp_path / "model"), "microsoft/resnet-50", "../../model", 7):
        with pytest.raises(BfalError, match="given to `bfal connect`"):
            parse_extra_params(settings, {"source_project": 1, "model": model})
    params = build_extra_params(settings, 1, Options(model="microsoft/resnet-50"))
    assert parse_extra_params(settings, params)[1].model == "microsoft/resnet-50"
    params = build_extra_params(settings, 1, Options(model=str(tmp_path / "model")))
    options = parse_extra_params(settings, params)[1]
    assert (tmp_path / "model").samefile(options.model)
    assert build_extra_params(settings, 1, options) == params


def test_project_model_overrides_the_servers_model_and_resolution(tmp_path):
    settings = Settings(tmp_path, resolution=224)
    options = parse_extra_params(settings, {"source_project": 1, "model": "pixels"})[1]
    assert build_pool(settings, FakeStudio(), 1, options).identity == "pixels-8px-v2"
    assert "-224px" in build_pool(settings, FakeStudio(), 1, Options()).identity
    with pytest.raises(BfalError, match="needs its model"):
        Options(resolution=224)
