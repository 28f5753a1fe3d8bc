"""C2PA, as the library's own reader sees it."""

import hashlib
import json

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from harness.receiver import Answer, Receiver
from harness.signing import read_manifest, signing_settings, time_stamps
from harness.speech_checkpoint import make_checkpoint
from inkmill.infra.errors import Misconfigured
from inkmill.infra.settings import Settings
from inkmill.pipeline.audio.formats import CONTENT_TYPES
from inkmill.pipeline.audio.sound import SoundFile
from inkmill.pipeline.errors import GenerationError
from inkmill.pipeline.pictures.read import read_picture
from inkmill.pipeline.pictures.write import write_picture
from inkmill.worker.signing import Signer


def output(kind):
    random = np.random.default_rng(0)
    if kind not in CONTENT_TYPES:
        return write_picture(random.integers(0, 256, (256, 256, 4), np.uint8), kind, model="m", seed=5)
    sound = SoundFile(kind, 24_000, 24_000, 1, "m", 5)
    sound.add(random.uniform(-0.5, 0.5, 96_000).astype(np.float32))
    return sound.finish()


@pytest.fixture(scope="module")
def signer(tmp_path_factory):
    return Signer(Settings(**signing_settings(tmp_path_factory.mktemp("signing"))))


@pytest.mark.parametrize("kind", ["png", "jpeg", "webp", "wav", "flac", "mp3"])
def test_the_reader_validates_each_format_and_rejects_one_changed_byte(signer, kind):
    plain = output(kind)
    signed = signer.sign(plain, "the-model").data
    report = read_manifest(signed, plain.content_type)
    assert (report["validation_state"], "the-model" in json.dumps(report)) == ("Valid", True)
    middle = len(plain.data) // 2
    changed = bytearray(signed)
    changed[signed.index(plain.data[middle : middle + 16])] ^= 1
    assert read_manifest(bytes(changed), plain.content_type)["validation_state"] == "Invalid"
    if plain.width:
        before, after = (
            read_picture(data, "", max_bytes=10**7, max_pixels=10**6) for data in (plain.data, signed)
        )
        assert (after.image, after.seed) == (before.image, 5)


@pytest.mark.parametrize("kind", ["opus", "aac", "pcm"])
def test_a_format_that_holds_no_manifest_is_left_alone(signer, kind):
    plain = output(kind)
    assert signer.sign(plain, "m") is plain


def test_other_keys_sign_and_one_of_another_certificate_is_refused(tmp_path):
    for key in (rsa.generate_private_key(65537, 2048), ec.generate_private_key(ec.SECP384R1())):
        settings = signing_settings(tmp_path, key)
        Signer(Settings(**settings))
    (tmp_path / "other").mkdir()
    other = signing_settings(tmp_path / "other", ec.generate_private_key(ec.SECP384R1()))
    with pytest.raises(Misconfigured, match="--signing-key"):
        Signer(Settings(**settings | {"signing_key": other["signing_key"]}))


def test_a_time_stamp_is_embedded_and_nothing_is_delivered_without_one(tmp_path):
    receiver = Receiver()
    headers = {"Content-Type": "application/timestamp-reply"}
    url = receiver.serve("/tsa", Answer(503), Answer(200, time_stamps(tmp_path / "tsa", receiver), headers))
    signer = Signer(Settings(**signing_settings(tmp_path), signing_timestamp_url=url))
    assert receiver.calls == []
    with pytest.raises(GenerationError, match="could not be signed"):
        signer.sign(output("png"), "m")
    report = read_manifest(signer.sign(output("png"), "m").data, "image/png")
    receiver.close()
    assert report["validation_state"] == "Valid"
    passed = report["validation_results"]["activeManifest"]["success"]
    assert "timeStamp.validated" in [status["code"] for status in passed]


def test_a_listener_gets_the_signed_file_which_names_neither_words_nor_customer(cluster, tmp_path):
    cluster.settings.update(family="qwen3-tts", model=make_checkpoint(tmp_path / "voice", "custom_voice"))
    cluster.start_api()
    cluster.start_worker(**signing_settings(tmp_path))
    with cluster.client(cluster.create_key(label="Acme")) as http:
        heard = http.post("/v1/audio/speech", json={"input": "Confidential.", "max_new_tokens": 12})
        job = cluster.finish({"id": heard.raise_for_status().headers["x-job-id"]})
    assert hashlib.sha256(heard.content).hexdigest() == job["output"][0]["sha256"]
    report = read_manifest(heard.content, "audio/mpeg")
    assert report["validation_state"] == "Valid"
    assert [word for word in (b"Confidential", b"Acme", job["id"].encode()) if word in heard.content] == []
