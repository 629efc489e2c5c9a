"""Stock servers on loopback: Label Studio in several versions, PostgreSQL, and a mock S3."""

import os
import secrets
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import requests

from ml_backend.local.studio import STUDIO_VERSION, Owner
from ml_backend.studio.client import StudioClient
from tests.e2e.helpers import ensure_test_environment, find_free_port, wait_until

START_TIMEOUT_SECONDS = 900


@contextmanager
def _run_server(command, health_url, log_path, environment=None):
    def is_up():
        assert process.poll() is None, log_path.read_text()[-3000:]
        try:
            return requests.get(health_url, timeout=60).ok
        except requests.ConnectionError:
            return False

    with log_path.open("wb") as file:
        options = {
            "stdin": subprocess.DEVNULL,
            "stdout": file,
            "stderr": file,
            "cwd": log_path.parent,
        }
        process = subprocess.Popen(command, env=environment, **options)
    try:
        wait_until(health_url, is_up, START_TIMEOUT_SECONDS)
        yield
    finally:
        process.kill()
        process.wait()


@contextmanager
def run_stock_studio(version, directory, port=None, **variables):
    """Run `label-studio start`, and yield its .url, .owner and .client, like LocalStudio."""
    # Older versions import pkg_resources, which later setuptools lack.
    setuptools = "setuptools" if version == STUDIO_VERSION else "setuptools<80"
    python = ensure_test_environment(f"studio-{version}", f"label-studio=={version}", setuptools)
    email = "owner@example.com"
    password = secrets.token_urlsafe()
    port = port or find_free_port()
    directory.mkdir(exist_ok=True)
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(directory),
        "PYTHONPATH": str(Path(__file__).with_name("stock")),
        "DJANGO_SETTINGS_MODULE": "stock_settings",
        "LABEL_STUDIO_BASE_DATA_DIR": str(directory),
        "LABEL_STUDIO_USERNAME": email,
        "LABEL_STUDIO_PASSWORD": password,
        "COLLECT_ANALYTICS": "false",
        "LATEST_VERSION_CHECK": "false",
        "SENTRY_DSN": "",
        "FRONTEND_SENTRY_DSN": "",
        "AWS_EC2_METADATA_DISABLED": "true",
        **variables,
    }
    command = [python, "-c", "from label_studio.server import main; main()", "start"]
    command += ["--no-browser", "--internal-host", "127.0.0.1", "--port", str(port)]
    url = f"http://127.0.0.1:{port}"
    with _run_server(command, f"{url}/health/", directory / "log", environment):
        owner = Owner(email, password, _create_token(url, "login", email, password))
        yield SimpleNamespace(url=url, owner=owner, client=StudioClient(url, owner.token))


@contextmanager
def run_postgres():
    """Run a new database, and yield the variables that make Label Studio use it."""
    candidates = [*sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")), shutil.which("initdb")]
    if not candidates[0]:
        pytest.fail("this test needs PostgreSQL's `initdb` and `pg_ctl`")
    bin_directory = Path(candidates[0]).parent
    port = find_free_port()
    user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL does not run as root
    with tempfile.TemporaryDirectory() as directory:

        def run_program(program, *arguments):
            command = [bin_directory / program, "-D", directory, *arguments]
            subprocess.run(command, check=True, user=user, cwd=directory, stdout=subprocess.DEVNULL)

        if user:
            shutil.chown(directory, user)
        run_program("initdb", "--username=studio", "--auth=trust", "--encoding=UTF8", "--no-sync")
        run_program("pg_ctl", "start", "-o", f"-h 127.0.0.1 -p {port} -k '' -c fsync=off")
        try:
            names = {"HOST": "127.0.0.1", "PORT": str(port), "NAME": "postgres", "USER": "studio"}
            yield {"DJANGO_DB": "default"} | {f"POSTGRE_{k}": v for k, v in names.items()}
        finally:
            run_program("pg_ctl", "stop", "--mode=immediate")


@contextmanager
def run_s3(directory):
    """Run moto's server, and yield its URL."""
    python = ensure_test_environment("moto", "moto[s3]", "flask", "flask-cors")
    port = find_free_port()
    url = f"http://127.0.0.1:{port}"
    with _run_server(
        [python, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)], url, directory / "s3.log"
    ):
        yield url


def sign_up(url):
    """Create a second account, and return a client for it."""
    return StudioClient(
        url, _create_token(url, "signup", "colleague@example.com", secrets.token_urlsafe())
    )


def _create_token(url, form_name, email, password):
    """Log in or sign up, and return a personal access token, or a legacy one on old versions."""
    with requests.Session() as session:
        session.get(form_url := f"{url}/user/{form_name}/")
        form = {"email": email, "password": password, "how_find_us": "Other", "elaborate": "-"}
        form["csrfmiddlewaretoken"] = session.cookies["csrftoken"]
        session.post(form_url, data=form, allow_redirects=False)
        response = session.post(f"{url}/api/token/")
        if not response.ok:
            response = session.get(f"{url}/api/current-user/token")
        return response.json()["token"]
