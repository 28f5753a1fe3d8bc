"""Hub ids, against a stand-in for the hub on loopback."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from safetensors.torch import save_file

from harness.single_files import comfy_transformer, folder_tensors
from inkmill.pipeline.checkpoint import Checkpoint
from inkmill.pipeline.errors import SetupError

COMMITS = {"main": "a" * 40, "v2": "b" * 40}
LOAD = """
import sys
from inkmill.pipeline.catalog import open_model
from inkmill.pipeline.engine import EngineOptions
from inkmill.pipeline.family import Limits
for _ in sys.stdin:
    model = open_model("maker/model", "v2", Limits())
    weights = len(list(model.architecture.checkpoint.folder.rglob("*.safetensors")))
    print(weights, "torch" in sys.modules, end=" ")
    print(model.load(EngineOptions(device="cpu")).provenance.revision, flush=True)
"""


def serve(folders, fetched):
    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            route, revision, *name = urlsplit(self.path).path.partition("maker/model/")[2].split("/")
            commit = COMMITS.get(revision, revision)
            folder = folders[commit]
            files = {
                str(path.relative_to(folder)): path.read_bytes()
                for path in folder.rglob("*")
                if path.is_file()
            }
            files["vae/run_me.bin"] = files["modeling.py"] = b"not wanted"
            if route == "resolve":
                body = files["/".join(name)]
                fetched.append((commit, "/".join(name)))
            elif route == "tree":
                listed = [
                    {"type": "file", "path": path, "size": len(data), "oid": etag(data)}
                    for path, data in files.items()
                ]
                body = json.dumps(listed).encode()
            else:
                body = json.dumps(
                    {"id": "maker/model", "sha": commit, "siblings": [{"rfilename": path} for path in files]}
                ).encode()
            self.send_response(200)
            for header in {
                "X-Repo-Commit": commit,
                "ETag": f'"{etag(body)}"',
                "Content-Length": len(body),
            }.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server


def asking(server, home):
    """The environment of a process that takes `server` for the hub."""
    return {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HOME": str(home),
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }


def etag(data):
    return hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest()


def test_a_revision_applies_to_every_component_and_loads_again_offline(checkpoint, turbo, tmp_path):
    fetched = []
    server = serve({COMMITS["main"]: checkpoint, COMMITS["v2"]: turbo}, fetched)
    environment = asking(server, tmp_path)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", LOAD], env=environment, **pipes) as process:

        def load():
            print(file=process.stdin, flush=True)
            return process.stdout.readline().split()

        with server:
            assert load() == ["0", "False", COMMITS["v2"]]
            server.shutdown()
        assert load() == ["4", "True", COMMITS["v2"]]
    assert {commit for commit, _ in fetched} == {COMMITS["v2"]}
    assert not [name for _, name in fetched if name.endswith((".bin", ".py"))]


@pytest.mark.parametrize("source", ["./missing", "missing", "/no/where", "a/b/c"])
def test_what_is_neither_a_folder_nor_a_hub_id_is_refused_at_once(source):
    with pytest.raises(SetupError, match="is not a folder, a hub id"):
        Checkpoint.locate(source)


def test_only_the_parts_that_no_single_file_replaces_are_downloaded(
    cluster, checkpoint, tmp_path, monkeypatch
):
    hub = shutil.copytree(checkpoint, tmp_path / "hub")
    (hub / "comfy").mkdir()
    save_file(comfy_transformer(folder_tensors(hub / "transformer")), hub / "comfy/one.safetensors")
    fetched = []
    server = serve({COMMITS["main"]: hub}, fetched)
    monkeypatch.setattr(os, "environ", asking(server, tmp_path))
    cluster.settings["model"] = "maker/model"
    with server:
        cluster.start_api()
        cluster.start_worker(transformer="maker/model/comfy/one.safetensors")
        job = cluster.finish(cluster.submit())
        server.shutdown()
    digest = hashlib.sha256((hub / "comfy/one.safetensors").read_bytes()).hexdigest()
    assert job["run"]["files"] == {"transformer": digest}
    folders = {name.partition("/")[0] for _, name in fetched if name.endswith(".safetensors")}
    assert folders == {"comfy", "text_encoder", "vae"}


@pytest.mark.parametrize("fixture", ["checkpoint", "qwen_image_edit"])
def test_a_worker_refuses_a_broken_tokenizer_before_it_downloads_weights(
    cluster, fixture, request, tmp_path, monkeypatch
):
    hub = shutil.copytree(request.getfixturevalue(fixture), tmp_path / "hub")
    os.truncate(hub / "processor/tokenizer.json", 100)
    fetched = []
    server = serve({COMMITS["main"]: hub}, fetched)
    monkeypatch.setattr(os, "environ", asking(server, tmp_path))
    with server:
        worker = cluster.run("worker", model="maker/model")
        assert worker.wait(60) == 2
        server.shutdown()
    assert "The tokenizer in" in worker.log
    assert [name for _, name in fetched if name.endswith(".safetensors")] == []


def test_an_edit_model_on_the_hub_gives_the_api_its_defaults(cluster, qwen_image_edit, tmp_path, monkeypatch):
    server = serve({COMMITS["main"]: qwen_image_edit}, [])
    monkeypatch.setattr(os, "environ", asking(server, tmp_path))
    cluster.settings |= {"model": "maker/model", "family": "qwen-image-edit"}
    with server:
        cluster.start_api()
        server.shutdown()
    fields = cluster.http.get("/v1/models").json()["data"][0]["input_schema"]["properties"]
    assert fields["num_inference_steps"]["default"] == 4
