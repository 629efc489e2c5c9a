"""Tests that are too slow for CI. They are collected only when this directory is named."""

from pathlib import Path

from tests.e2e.conftest import browser, page, playwright  # noqa: F401


def pytest_ignore_collect(collection_path, config):
    named = [(config.invocation_params.dir / a.partition("::")[0]).resolve() for a in config.args]
    return None if any(path.is_relative_to(Path(__file__).parent) for path in named) else True
