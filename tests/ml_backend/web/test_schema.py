"""The API against its own OpenAPI document."""

import json
import subprocess
import sys
from pathlib import Path

from tests.offline import PAIR, serve_patterns

CONFIG = """
[[operations]]
include-operation-id = "classify_image"
# Random bytes fit the schema, and are no image.
checks.positive_data_acceptance.expected-statuses = ["2xx", "415", "422"]

[[operations]]
include-operation-id = "write_predictions"
# Label Studio is down here.
checks.not_a_server_error.expected-statuses = ["2xx", "4xx", "502"]
"""


def test_schemathesis_finds_nothing(tmp_path):
    (tmp_path / "schemathesis.toml").write_text(CONFIG)
    with serve_patterns(tmp_path) as api:
        document = api.request_json("GET", f"{api.url}/openapi.json")
        operations = [route for routes in document["paths"].values() for route in routes.values()]
        # Any other project id would get no further than its 404.
        for parameter in (p for route in operations for p in route.get("parameters", ())):
            if parameter["name"] == "pair_project":
                parameter["schema"]["enum"] = [PAIR]
        (tmp_path / "openapi.json").write_text(json.dumps(document))
        command = [Path(sys.executable).with_name("schemathesis"), "run", "openapi.json"]
        command += ["--url", api.url]
        command += ["--header", f"Authorization: Bearer {api.token}", "--checks", "all"]
        command += ["--phases", "examples,coverage,fuzzing", "--max-examples", "5"]
        command += ["--generation-deterministic", "--suppress-health-check", "all"]
        command += ["--request-timeout", "120"]
        run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert f"Tested: {len(operations)}" in run.stdout
