"""The local Label Studio requires an invitation, and serves no file but the images."""

import pytest
import requests
from PIL import Image

from ml_backend.images.urls import build_local_url
from ml_backend.studio.client import StudioError


def submit_sign_up_form(url, email):
    """Submit the sign-up form at `url`, and return the HTTP status."""
    session = requests.Session()
    session.get(url, timeout=60)
    form = {"email": email, "password": "a long password", "how_find_us": "Other", "elaborate": "x"}
    form["csrfmiddlewaretoken"] = session.cookies["csrftoken"]
    return session.post(url, data=form, allow_redirects=False, timeout=60).status_code


@pytest.fixture
def linked_directory(local_studio, studio, tmp_path):
    """A project's id, and the symbolic link through which it serves a user's directory."""
    project = studio.post("/api/projects/", json={"title": "Folder"})["id"]
    (photos := tmp_path / "photos").mkdir()
    (link := local_studio.document_root / f"link-{project}").symlink_to(photos)
    studio.post("/api/storages/localfiles/", json={"project": project, "path": str(link)})
    return project, link


def test_only_images_in_the_directory_are_served(studio, linked_directory, tmp_path):
    _, link = linked_directory
    for path in (link / "a.png", link / "no extension", link / ".hidden.png", tmp_path / "b.png"):
        Image.new("L", (4, 4)).save(path, "PNG")
    for name in ("notes.txt", "id_rsa"):
        (link / name).write_text("private")

    def get_status(name, headers):
        url = studio.url + build_local_url(f"{link.name}/{name}")
        return requests.get(url, headers=headers, timeout=60).status_code

    names = ["a.png", "no extension", ".hidden.png", "../b.png", "notes.txt", "id_rsa"]
    served = [name for name in names if get_status(name, studio.get_auth_headers()) == 200]
    assert served == ["a.png", "no extension"]
    assert get_status("a.png", {}) == 401


def test_export_storage_in_the_directory_is_refused(studio, linked_directory):
    project, link = linked_directory
    with pytest.raises(StudioError, match="does not write"):
        studio.post("/api/storages/export/localfiles", json={"project": project, "path": str(link)})
    assert list(link.iterdir()) == []


def test_signing_up_requires_the_invite_link(studio):
    assert submit_sign_up_form(f"{studio.url}/user/signup/", "stranger@example.com") == 403
    invite = studio.url + studio.get("/api/invite")["invite_url"]
    assert submit_sign_up_form(invite, "colleague@example.com") == 302
    emails = [user["email"] for user in studio.get("/api/users/")]
    assert "colleague@example.com" in emails
    assert "stranger@example.com" not in emails
