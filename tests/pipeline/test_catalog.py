import io
import re
import subprocess
import tomllib
from contextlib import closing
from importlib import import_module

import httpx
import psutil
import pytest
from PIL import Image

from harness.cluster import clean_environment
from harness.commands import INKMILL, ROOT, connect, running
from harness.omni import Omni
from harness.ports import free_port
from harness.release import RELEASES
from harness.waiting import until
from inkmill.cli import wiring
from inkmill.infra.errors import Misconfigured
from inkmill.infra.settings import Settings
from inkmill.pipeline.catalog import find_family, open_model
from inkmill.pipeline.checkpoint import Checkpoint
from inkmill.pipeline.errors import SetupError
from inkmill.pipeline.family import Limits

GUIDE = "docs/adding-a-family.md"
SLOWER = """
import time
quick_step = FadeEngine.step
FadeEngine.step = lambda *arguments: (time.sleep(0.05), quick_step(*arguments))
"""
# Every name that the docs offer, by its module.
PUBLIC = {
    "client": "AsyncClient Client InkmillError APIError JobFailed Unreachable WaitTimeout",
    "pipeline": "load",
    "pipeline.declared": "ADDED AudioLink Declaration DeclaredModel ImageLink LONG_TEXT Turn idle refusal",
    "pipeline.engine": "Artifact Engine EngineOptions Frame Provenance Sample Task",
    "pipeline.errors": "DeviceFault GenerationError InputError InputTooLarge SetupError UpstreamFault",
    "pipeline.family": "Attachment Limits Link Model NativeModel Plan",
    "pipeline.pictures.write": "OutputFormat on_white write_picture write_preview",
    "pipeline.forwarded.images": "ImageModel ImageRequest",
    "pipeline.forwarded.model": "Errand ForwardedModel",
    "pipeline.forwarded.chat": "answer",
    "pipeline.forwarded.speech": "speak",
    "pipeline.forwarded.upstream": "Upstream cut_short unusable",
}
NOWHERE = "http://127.0.0.1/v1"  # never called


def install(folder, entry_points):
    about = folder / "paints-1.0.dist-info"
    about.mkdir(parents=True)
    (about / "METADATA").write_text("Metadata-Version: 2.1\nName: paints\nVersion: 1.0\n")
    for group, entries in entry_points.items():
        lines = [f"[{group}]", *(f"{name} = {target}" for name, target in entries.items())]
        (about / "entry_points.txt").write_text("\n".join(lines))


@pytest.mark.parametrize("released", [False, True], ids=["today's guide", "the released guide"])
def test_the_guides_package_serves_both_its_families_and_no_process_loads_torch(tmp_path, released):
    guide = (ROOT / GUIDE).read_text()
    if released:
        guide = subprocess.check_output(["git", "show", f"{RELEASES[-1]}:{GUIDE}"], cwd=ROOT, text=True)
    site, port, omni = tmp_path / "site", free_port(), Omni("maker/any").start()
    install(site, tomllib.loads(re.search(r"(?s)```toml\n(.*?)```", guide)[1])["project"]["entry-points"])
    (site / "paints").mkdir()
    for name, code in re.findall(r"(?s)```python\n# (\S+)\n(.*?)```", guide):
        (site / name).write_text(code + SLOWER * name.endswith("fade.py"))
    commands = re.search(r"(?s)```sh\n(.*?)```", guide)[1].replace("http://localhost:8091/v1", omni.url)
    up, worker = ([INKMILL, *line.split()[1:]] for line in commands.splitlines())
    ours = {"PYTHONPATH": str(site), "INKMILL_DATA": str(tmp_path / "data"), "INKMILL_PORT": str(port)}
    environment = clean_environment() | ours | {"INKMILL_LEASE_SECONDS": "4"}

    def make(model, **fields):
        job = http.post(
            "/v1/jobs", json={"model": model, "input": fields}, headers={"Prefer": "wait=60"}
        ).json()
        assert (job.get("status"), job.get("attempts")) == ("succeeded", 1), job
        return Image.open(io.BytesIO(httpx.get(job["output"][0]["url"], trust_env=False).content))

    with (
        running(up, environment, tmp_path / "up.log") as service,
        closing(connect(port, service)) as http,
        running(worker, environment, tmp_path / "worker.log"),
    ):
        outlasting_a_lease = make("fade", prompt="#ff8000", num_inference_steps=100)
        assert outlasting_a_lease.getpixel((9, 9)) == (255, 128, 0, 255)
        until(lambda: "posters" in http.get("/v1/fleet").json()["models"])
        assert make("posters", prompt="a fox", look="neon", size="64x96").size == (64, 96)
        assert omni.heard("a fox, as a neon poster")[0].fields["guidance_scale"] == 3

        pids = [each["pid"] for each in http.get("/v1/fleet").json()["workers"]]
        libraries = " ".join(each.path for pid in pids for each in psutil.Process(pid).memory_maps())
        assert (len(pids), "numpy" in libraries, "libtorch" in libraries) == (2, True, False)
    omni.stop()


def test_every_import_path_that_the_docs_offer_is_there():
    offered = [(f"inkmill.{module}", names) for module, names in PUBLIC.items()]
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        offered += re.findall(r"(?m)^from (inkmill\S*) import ([\w, ]+)", page.read_text())
    assert len(offered) > len(PUBLIC) + 10
    for module, names in offered:
        assert [name for name in re.findall(r"\w+", names) if not hasattr(import_module(module), name)] == []


def test_a_broken_package_harms_only_its_own_family_and_replaces_none(tmp_path, monkeypatch):
    install(
        tmp_path, {"inkmill.families": {"broken": "no_such_module:Family", "qwen3-tts": "no_such_module:Tts"}}
    )
    monkeypatch.syspath_prepend(tmp_path)

    assert find_family("qwen3-tts").family == "qwen3-tts"
    with pytest.raises(SetupError, match=r"broken .* cannot be imported: No module"):
        find_family("broken")
    with pytest.raises(SetupError, match=r"no family qwen3\. There are qwen-image-2\.1, .*, broken"):
        find_family("qwen3")


def test_more_models_are_named_by_their_source_unless_given_a_name():
    more = "qwen3-tts, small = qwen-image-2.1:sandbox, openai-image:maker/any:v2"
    models = wiring.open_models(Settings(family="qwen-image-edit", more_models=more))
    assert {name: model.family for name, model in models.items()} == {
        "Qwen/Qwen-Image-Edit-2511": "qwen-image-edit",
        "Qwen/Qwen3-TTS-12Hz-1.7B-CustomVoice": "qwen3-tts",
        "small": "qwen-image-2.1",
        "maker/any:v2": "openai-image",
    }


@pytest.mark.parametrize("flag", ["models", "more_models"])
def test_a_listed_model_needs_no_family_if_its_checkpoint_names_one(flag, tmp_path, monkeypatch):
    for name in ("mine", "qwen3-tts"):
        (tmp_path / name).symlink_to(Checkpoint.locate("sandbox").folder)
    monkeypatch.chdir(tmp_path)
    settings = {flag: f"toy=sandbox, near=mine, far={tmp_path}/mine, speech=qwen3-tts"}
    if flag == "more_models":
        settings["model"] = "sandbox"
    models = wiring.open_models(Settings(**settings))
    assert {models[name].family for name in ("toy", "near", "far")} == {"qwen-image-2.1"}
    assert models["speech"].family == "qwen3-tts"
    (hub,) = wiring.each_model(Settings(models="owner/name"))
    assert (hub.family, hub.model, hub.model_name) == (None, "owner/name", "owner/name")


@pytest.mark.parametrize(
    ("opener", "settings", "said"),
    [
        (wiring.open_models, {"more_models": "=qwen3-tts"}, "not .NAME=.FAMILY"),
        (wiring.open_models, {"more_models": "qwen3-tss"}, "no family qwen3-tss"),
        (wiring.open_models, {"more_models": "openai-image"}, "no default model"),
        (wiring.open_models, {"more_models": "sandbox=qwen3-tts"}, "Two models are called sandbox"),
        (wiring.open_worker_model, {"upstream": NOWHERE}, "needs --family"),
        (wiring.open_worker_model, {"family": "openai-image"}, "Give its URL with --upstream"),
        (wiring.open_worker_model, {"family": "qwen-image-2.1", "upstream": NOWHERE}, "takes no --upstream"),
        (wiring.open_worker_model, {"family": "qwen-image-edit", "upstream": NOWHERE, "vae": "a"}, "--vae"),
        (wiring.open_worker_model, {"upstream": NOWHERE.removesuffix("/v1")}, "should end in /v1"),
        (wiring.open_worker_model, {"upstream": "http://127.0.0.1:port/v1"}, "should be an http"),
    ],
)
def test_settings_that_cannot_work_are_refused_with_the_cause(opener, settings, said):
    with pytest.raises((Misconfigured, SetupError, ValueError), match=said):
        opener(Settings(model="sandbox", **settings))


def test_a_checkpoint_with_one_config_is_refused_by_its_model_type(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(SetupError, match="model_type is llama, but the native families run"):
        open_model(str(tmp_path), None, Limits())
