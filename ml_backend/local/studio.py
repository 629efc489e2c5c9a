"""Install a private Label Studio Community, and run it without telemetry or open sign-up.

It has a virtual environment of its own, so that its pins do not bind bfal's.
"""

import hashlib
import ipaddress
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout
from platformdirs import user_cache_path
from uv import find_uv_bin

from ml_backend.errors import BfalError
from ml_backend.http_config import list_ca_files
from ml_backend.json_objects import Json
from ml_backend.local import network
from ml_backend.store.data_dir import write_private_json
from ml_backend.studio.client import StudioClient, StudioError

STUDIO_VERSION = "1.23.2"
REQUIREMENTS = (f"label-studio=={STUDIO_VERSION}",)
# Label Studio pins releases of these that do not work on Python 3.14.
OVERRIDES = ("django-environ>=0.14", "label-studio-sdk>=2.1.6")
MAX_ERROR_LINES = 8

type ProgressCallback = Callable[[str], None]

START_TIMEOUT_SECONDS = 900
SERVER_SCRIPT = Path(__file__).with_name("server") / "__main__.py"
# Label Studio reads variables as common as HOST, DEBUG and CI, so it inherits only these.
INHERITED_VARIABLES = ("PATH", "HOME", "LANG", "LC_ALL", "TMPDIR", "LD_LIBRARY_PATH")


def get_environment_directory() -> Path:
    """Return the cache directory for this combination of requirements and Python version."""
    specification = repr((REQUIREMENTS, OVERRIDES, sys.implementation.cache_tag))
    digest = hashlib.sha256(specification.encode()).hexdigest()[:8]
    return user_cache_path("bfal") / f"label-studio-{STUDIO_VERSION}-{digest}"


def ensure_environment(report_progress: ProgressCallback = lambda line: None) -> Path:
    """Install Label Studio unless it is installed, and return its Python executable.

    Concurrent callers wait for a single installation. `report_progress` receives status lines.
    """
    directory = get_environment_directory()
    python = directory / "bin" / "python"
    # A symbolic link, so this is also false once the base interpreter has been uninstalled.
    if python.exists():
        return python
    try:
        directory.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(f"{directory}.lock")
        try:
            acquired = lock.acquire(blocking=False)
        except Timeout:
            report_progress("waiting for another bfal process, which is installing it")
            acquired = lock.acquire()
        with acquired:
            if not python.exists():
                _install_environment(directory, report_progress)
    except OSError as error:
        raise BfalError(
            f"cannot install Label Studio in {directory.parent} ({error.strerror}): "
            "set XDG_CACHE_HOME to a writable directory with 2 GB of free space"
        ) from None
    return python


def _install_environment(directory: Path, report_progress: ProgressCallback) -> None:
    """Build the environment under a temporary name, and rename it to `directory` when complete."""
    prefix = f"{directory.name}.partial-"
    for abandoned in directory.parent.glob(f"{prefix}*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    # The name is unique because the uv process of a killed bfal may still be writing to its own.
    with tempfile.TemporaryDirectory(
        prefix=prefix, dir=directory.parent, ignore_cleanup_errors=True
    ) as name:
        staging = Path(name)
        report_progress("resolving packages")
        (staging / "overrides.txt").write_text("\n".join(OVERRIDES))
        create = ["venv", "--no-project", "--relocatable", "--python", sys.executable, "venv"]
        _run_uv(create, staging, lambda line: None)
        install = ["pip", "install", "--python", "venv/bin/python", "--overrides", "overrides.txt"]
        _run_uv([*install, *REQUIREMENTS], staging, report_progress)
        shutil.rmtree(directory, ignore_errors=True)
        (staging / "venv").rename(directory)


def _run_uv(arguments: list[str], directory: Path, report_progress: ProgressCallback) -> None:
    """Run uv in `directory`, and raise BfalError with the end of its output if it fails."""
    lines = []
    with subprocess.Popen(
        [find_uv_bin(), "--color", "never", *arguments],
        cwd=directory,
        env=_build_uv_variables(directory),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        assert process.stdout
        try:
            for line in map(str.strip, process.stdout):
                # Lines that start with "+" list the installed packages.
                if line and not line.startswith("+"):
                    lines.append(line)
                    report_progress(line)
        except BaseException:
            process.terminate()
            raise
    if process.returncode:
        output = "\n  ".join(lines[-MAX_ERROR_LINES:])
        raise BfalError(
            f"cannot install Label Studio {STUDIO_VERSION}, which the first `bfal up` downloads "
            "from the Python package index. Check the network connection and HTTPS_PROXY, or set "
            f"UV_DEFAULT_INDEX to a mirror, and run the command again. uv reported:\n  {output}"
        )


def _build_uv_variables(directory: Path) -> dict[str, str]:
    """Return uv's environment variables, with bfal's CA certificates and pip's index URL."""
    # uv reads only one file of certificates.
    bundle = directory / "certificates.pem"
    bundle.write_bytes(b"\n".join(path.read_bytes() for path in list_ca_files()))
    variables = os.environ | {"SSL_CERT_FILE": str(bundle)}
    if "PIP_INDEX_URL" in variables and "UV_INDEX_URL" not in variables:
        variables.setdefault("UV_DEFAULT_INDEX", variables["PIP_INDEX_URL"])
    return variables


@dataclass(frozen=True)
class Owner:
    """Label Studio's first account. `token` is a legacy token of at most 40 characters."""

    email: str
    password: str = field(repr=False)
    token: str = field(repr=False)


def get_template_database_path() -> Path:
    """Return the cache path of an empty, migrated database, which new servers copy."""
    return user_cache_path("bfal") / f"label-studio-{STUDIO_VERSION}-blank.sqlite3"


class LocalStudio:
    """A Label Studio process that stores its data in `directory`.

    It serves local files from `document_root` only. `environment` overrides its variables.
    """

    def __init__(
        self,
        directory: Path,
        owner: Owner,
        port: int,
        host: str = network.LOOPBACK,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self.directory = directory.absolute()
        self.owner = owner
        self.port = port
        self.host = host
        self.document_root = self.directory / "files"
        self.log_path = self.directory / "label-studio.log"
        self.url = f"http://{network.get_local_address(host)}:{port}"
        self.client = StudioClient(self.url, owner.token)
        self._state_path = self.directory / "state.json"
        self._state: Json = {}
        self._variable_overrides = dict(environment or {})
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        self.start_process()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        """Start the process, and wait until it accepts requests."""
        self.start_process()
        self.wait_until_ready()

    def start_process(self) -> None:
        """Install Label Studio if necessary, and start it without waiting until it is ready."""
        python = ensure_environment()
        network.check_port_free(self.host, self.port, "--studio-port")
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.document_root.mkdir(exist_ok=True)
        self._state_path.unlink(missing_ok=True)
        self._state = {}
        with self.log_path.open("wb") as log_file:
            self._process = subprocess.Popen(
                [python, "-P", "-u", SERVER_SCRIPT],
                cwd=self.directory,
                env=self._build_variables(),
                stdin=subprocess.PIPE,
                stdout=log_file,
                stderr=log_file,
                # Ctrl-C then reaches only bfal, which stops Label Studio last.
                process_group=0,
                umask=0o077,
            )
        configuration = {
            "host": self.host,
            "port": self.port,
            "owner": asdict(self.owner),
            "template_database": str(get_template_database_path()),
        }
        assert self._process.stdin
        # It contains secrets, and other users can read a command line.
        self._process.stdin.write(json.dumps(configuration).encode() + b"\n")
        self._process.stdin.flush()

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            self.check_alive()
            try:
                self.client.get("/health/")
            except StudioError:
                time.sleep(0.1)
            else:
                return
        raise BfalError(
            f"Label Studio did not start in {START_TIMEOUT_SECONDS} s: see {self.log_path}"
        )

    def check_alive(self) -> None:
        """Raise BfalError unless the process is running."""
        if self._process is None or self._process.poll() is not None:
            raise BfalError(f"Label Studio has stopped: see {self.log_path}")

    def publish_state(self, state: Json) -> None:
        """Write `state` to the file that server/middleware.py serves to the labeling page."""
        if state != self._state:
            # On a full disk the page keeps the previous state, and bfal keeps running.
            with suppress(BfalError, OSError):
                write_private_json(self._state_path, state)
                self._state = state

    def stop(self) -> None:
        if self._process is not None:
            self._process.terminate()
            self._process.communicate()
            self._process = None

    def _build_variables(self) -> dict[str, str]:
        """Return the environment variables of the Label Studio process."""
        address = network.get_local_address(self.host)
        is_private = ipaddress.ip_address(self.host).is_loopback
        return {
            **{name: os.environ[name] for name in INHERITED_VARIABLES if name in os.environ},
            "DJANGO_SETTINGS_MODULE": "ml_backend.local.server.settings",
            "BFAL_SESSION_COOKIE": f"bfal_studio_{self.port}",
            "BFAL_STATE_FILE": str(self._state_path),
            "BASE_DATA_DIR": str(self.directory),
            "DATABASE_NAME": str(self.directory / "label_studio.sqlite3"),
            "LOG_LEVEL": "WARNING",
            "COLLECT_ANALYTICS": "false",
            "LATEST_VERSION_CHECK": "false",
            "SENTRY_DSN": "",
            "FRONTEND_SENTRY_DSN": "",
            "DISABLE_SIGNUP_WITHOUT_LINK": "true",
            "ALLOWED_HOSTS": f"{address},localhost" if is_private else "*",
            # SSRF protection stays on, and allows only the backend's address.
            "USE_DEFAULT_BANNED_SUBNETS": "false",
            "USER_ADDITIONAL_BANNED_SUBNETS": ",".join(network.list_subnets_except(address)),
            # The defaults of 1 s and 3 s are too short while images are being embedded.
            "ML_TIMEOUT_HEALTH": "30",
            "ML_TIMEOUT_SETUP": "30",
            "LOCAL_FILES_SERVING_ENABLED": "true",
            "LOCAL_FILES_DOCUMENT_ROOT": str(self.document_root),
            # Otherwise uploads are delegated to nginx, which is not running.
            "USE_NGINX_FOR_UPLOADS": "false",
            # Otherwise each import of predictions recounts those of the whole project.
            "fflag_fix_back_4620_memory_efficient_predictions_import_08012025_short": "true",
            **self._variable_overrides,
        }
