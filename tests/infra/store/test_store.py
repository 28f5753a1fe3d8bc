import base64
import hashlib
import secrets
import time
from pathlib import Path

import httpx
import pytest

from harness.receiver import Answer, Receiver
from harness.tls import certify
from harness.waiting import until
from inkmill.infra.errors import Misconfigured
from inkmill.infra.settings import Settings
from inkmill.infra.store import StoreAway, open_store


@pytest.fixture
def open_s3(s3, monkeypatch):
    for name, value in s3.variables.items():
        monkeypatch.setenv(name, value)
    return lambda **more: open_store(Settings(store=f"s3://{s3.bucket}/{secrets.token_hex(4)}/", **more))


@pytest.fixture(params=["folder", "s3"])
def store(request, tmp_path):
    if request.param == "s3":
        return request.getfixturevalue("open_s3")()
    return open_store(Settings(store=str(tmp_path / "new folder")))


def test_files_are_stored_listed_and_deleted(store):
    for key in ("outputs/a/1.png", "outputs/a/2.png", "outputs/ab/1.png"):
        store.put(key, key.encode(), "image/png")
    assert store.get("outputs/a/2.png") == b"outputs/a/2.png"
    found = sorted(store.scan("outputs/a/"), key=lambda file: file.key)
    assert [file.key for file in found] == ["outputs/a/1.png", "outputs/a/2.png"]
    assert found[0].modified == pytest.approx(time.time(), abs=30)
    store.delete(["outputs/a/1.png", "outputs/a/2.png", "outputs/never/was.png"])
    assert store.get("outputs/a/1.png") is None
    assert [file.key for file in store.scan("outputs/")] == ["outputs/ab/1.png"]


def test_a_move_is_not_dropped_when_a_deletion_takes_away_its_empty_folder(tmp_path, monkeypatch):
    store = open_store(Settings(store=str(tmp_path)))
    store.put("outputs/a/staged", b"picture", "image/png")
    replace = Path.replace

    def after_a_deletion(source, target):
        store.delete(["destinations/a/old.png"])
        return replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", after_a_deletion)
        with pytest.raises(StoreAway) as outage:
            store.move("outputs/a/staged", "destinations/a/new.png")
    assert not outage.value.lasting
    assert [store.move("outputs/a/staged", "destinations/a/new.png") for _ in range(2)] == [True, False]


def test_an_s3_link_is_signed_for_the_public_address_and_expires(open_s3, s3):
    store = open_s3(url_seconds=2, store_public_url=s3.url.replace("127.0.0.1", "localhost"))
    store.put("outputs/a/1.png", b"picture", "image/png")
    link = store.link("outputs/a/1.png", "")
    assert link.startswith("http://localhost:")
    with httpx.Client() as http:
        answer = http.get(link)
        assert (answer.content, answer.headers["content-type"]) == (b"picture", "image/png")
        assert http.get(link.replace("localhost", "127.0.0.1")).status_code == 403
        until(lambda: http.get(link).status_code == 403)


def test_an_upload_over_https_has_an_md5_and_no_checksum_trailer(open_s3, monkeypatch, tmp_path):
    server = Receiver(tls=certify("127.0.0.1", tmp_path / "ca.pem"))
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "ca.pem"))
    server.serve("/", Answer())
    open_s3().put("outputs/a/1.png", b"picture", "image/png")
    server.close()
    [call] = server.calls
    assert call.body == b"picture"
    assert call.headers["content-md5"] == base64.b64encode(hashlib.md5(b"picture").digest()).decode()
    assert not [name for name in call.headers if "checksum" in name or "trailer" in name]
    assert "expect" not in call.headers


@pytest.mark.parametrize("size_bytes", [0, 2_000_000])
def test_wrong_credentials_are_told_from_an_outage(open_s3, monkeypatch, size_bytes):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(StoreAway) as refusal:
        open_s3().put("outputs/a/1.png", bytes(size_bytes), "image/png")
    assert refusal.value.lasting


def test_a_web_address_is_not_taken_for_a_folder():
    with pytest.raises(Misconfigured, match="AWS_ENDPOINT_URL"):
        open_store(Settings(store="https://bucket.invalid/images"))


def test_a_scan_can_begin_after_a_key_that_is_not_there(store):
    for name in ("09-a", "10-a", "11-a"):
        store.put(f"sorted/{name}", b"", "text/plain")
    found = store.scan("sorted/", after="sorted/10")
    assert sorted(file.key for file in found) == ["sorted/10-a", "sorted/11-a"]
