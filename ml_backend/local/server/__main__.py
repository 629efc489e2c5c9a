"""Run Label Studio with the JSON configuration on standard input, until that input is closed."""

import gc
import json
import os
import shutil
import sqlite3
import sys
import threading
from contextlib import closing
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path

import label_studio


def register_bfal_package() -> None:
    """Make `ml_backend` importable, without adding bfal's site-packages to `sys.path`."""
    spec = PathFinder.find_spec("ml_backend", [str(Path(__file__).parents[3])])
    assert spec
    sys.modules["ml_backend"] = module_from_spec(spec)


def exit_with_parent() -> None:
    # The operating system closes the pipe however bfal exits, including on SIGKILL.
    sys.stdin.read()
    os._exit(0)


def migrate_database(database_path: Path, template_path: Path) -> None:
    """Apply pending migrations, and cache an empty result at `template_path` for new servers."""
    from django.contrib.auth import get_user_model
    from django.core.management import call_command
    from label_studio.server import is_database_synchronized

    if not is_database_synchronized("default"):
        call_command("migrate", verbosity=0, skip_checks=True)
    if not template_path.exists() and not get_user_model().objects.exists():
        temporary_path = template_path.with_suffix(f".{os.getpid()}")
        try:
            template_path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(database_path)) as connection:
                connection.execute("VACUUM INTO ?", [str(temporary_path)])
            temporary_path.replace(template_path)
        except (OSError, sqlite3.Error) as error:
            print(f"Cannot cache the template database at {template_path}: {error}")


def ensure_owner(email: str, password: str, token: str) -> None:
    """Create the first account, or reset its password and token if it does not have `token`."""
    from django.contrib.auth import get_user_model
    from django.db import transaction
    from organizations.models import Organization
    from rest_framework.authtoken.models import Token

    users = get_user_model().objects
    with transaction.atomic():
        owner = users.order_by("id").first()
        if owner is None:
            # Without `allow_newsletters`, Label Studio shows a subscription prompt.
            owner = users.create_user(email=email, password=password, allow_newsletters=False)
            owner.active_organization = Organization.create_organization(
                created_by=owner, title="bfal", legacy_api_tokens_enabled=True
            )
        elif not Token.objects.filter(user=owner, key=token).exists():
            # bfal generated new secrets, or the token was reset in Label Studio.
            owner.set_password(password)
        owner.save()
        if not Token.objects.filter(user=owner).update(key=token):
            Token.objects.create(user=owner, key=token)


def main() -> None:
    configuration = json.loads(sys.stdin.readline())
    threading.Thread(target=exit_with_parent, daemon=True).start()
    # Startup allocates millions of long-lived objects, so garbage collection only costs time.
    gc.disable()

    database_path = Path(os.environ["DATABASE_NAME"])
    template_path = Path(configuration["template_database"])
    if template_path.exists() and not database_path.exists():
        temporary_path = database_path.with_suffix(".new")
        shutil.copyfile(template_path, temporary_path)
        temporary_path.replace(database_path)

    register_bfal_package()
    # Label Studio's applications import each other as top-level packages.
    sys.path.insert(0, label_studio.__path__[0])
    from django.core.servers import basehttp
    from django.core.wsgi import get_wsgi_application
    from django.urls import get_resolver

    application = get_wsgi_application()
    get_resolver().check()  # imports every view now, so that the first request does not wait
    from ml_backend.local.server.predictions import install_fast_predictions

    install_fast_predictions()
    gc.freeze()
    gc.enable()
    migrate_database(database_path, template_path)
    ensure_owner(**configuration["owner"])

    # Headers and body are separate writes, which Nagle's algorithm delays by 40 ms a request.
    basehttp.WSGIRequestHandler.disable_nagle_algorithm = True
    basehttp.WSGIServer.request_queue_size = 128
    host = configuration["host"]
    basehttp.run(host, configuration["port"], application, ipv6=":" in host, threading=True)


if __name__ == "__main__":
    main()
