import pytest
from playwright.sync_api import expect

from harness.omni import Omni
from harness.random_qwen_image import make_checkpoint
from harness.sounds import wav
from tests.api.console.actions import button, choose, fill, generate
from tests.cli.calls import inkmill
from tests.pipeline.pictures.forms import SCENE, saved

EDITOR = "Qwen/Qwen-Image-Edit-2511"
VOICE = "Qwen/Qwen3-TTS-12Hz-1.7B-CustomVoice"


def test_each_model_has_its_own_form_and_one_that_a_worker_brings_joins_the_menu(cluster, visit):
    omni = Omni(VOICE).start()
    cluster.start_api(more_models="hunyuan=hunyuan-image-3.0")
    page = visit(cluster=cluster)
    menu = page.get_by_label("Model", exact=True)
    menu.select_option("hunyuan")
    expect(page.locator("#field-bot_task")).to_be_attached()

    cluster.start_worker(family="qwen3-tts", model=VOICE, model_name="speech", upstream=omni.url)
    expect(menu.locator("option")).to_have_text(["sandbox", "hunyuan", "speech"])
    expect(menu).to_have_value("hunyuan")
    menu.select_option("speech")
    expect(page.locator("#field-voice")).to_be_attached()
    expect(page.locator("#field-bot_task, #field-ref_text")).to_have_count(0)
    page.locator("#field-prompt").fill("Hello.")
    page.locator("#generate").click()

    expect(page.locator("#stage audio")).to_have_js_property("duration", 0.5)
    omni.stop()


def test_the_settings_that_people_change_most_are_in_view(visit):
    labels = visit().locator(".settings label:visible")
    expect(labels).to_have_text(["Width", "Height", "Count", "Inference steps", "Seed", "Aspect ratio"])


def test_a_voice_is_cloned_designed_or_kept_with_the_fields_in_view(cluster, visit):
    names = {"clone": "Base", "design": "VoiceDesign", "preset": "CustomVoice"}
    models = ",".join(f"{name}=qwen3-tts:Qwen/Qwen3-TTS-12Hz-1.7B-{task}" for name, task in names.items())
    cluster.start_api(more_models=models)
    page = visit(cluster=cluster)
    menu = page.get_by_label("Model", exact=True)
    menu.select_option("design")
    expect(page.locator("#field-instructions")).to_be_visible()
    menu.select_option("preset")
    page.locator("#field-voice").select_option("eric")
    menu.select_option("clone")
    choose(page, "ref_audio", "me.wav", wav(1, seconds=2))
    expect(page.locator("#field-ref_text")).to_be_visible()
    button(page, "Remove me.wav").click()

    button(page, "Library").click()
    form = page.get_by_role("form", name="A new voice")
    form.get_by_label("Name").fill("<b>me")
    form.get_by_label("Recording").set_input_files(
        {"name": "me.wav", "mimeType": "audio/wav", "buffer": wav(1, seconds=2)}
    )
    button(page, "Keep the voice").click()
    expect(page.locator("#field-voice option")).to_have_text(["not set", "<b>me"])
    page.keyboard.press("Escape")
    page.locator("#field-voice").select_option("<b>me")
    page.locator("#field-prompt").fill("Hello.")
    assert cluster.get(generate(page))["input"]["ref_audio"].startswith("voice:")

    page.once("dialog", lambda dialog: dialog.accept())
    button(page, "Library").click()
    button(page, "Delete <b>me").click()
    expect(page.locator("#field-voice")).to_have_count(0)
    expect(form.get_by_label("Name")).to_be_focused()


def test_a_mask_is_offered_for_a_starting_picture_whether_or_not_the_model_edits(cluster, visit, tmp_path):
    cluster.start_api(more_models=f"drawer=qwen-image:{make_checkpoint(tmp_path / 'drawer')}")
    page = visit(cluster=cluster)
    for model in ("drawer", "sandbox"):
        page.get_by_label("Model", exact=True).select_option(model)
        expect(page.locator("#field-images")).to_have_count(int(model == "sandbox"))
        expect(button(page, "Paint a mask")).to_be_hidden()
        choose(page, "init_image", "a.png", saved(SCENE))
        expect(button(page, "Paint a mask")).to_be_visible()
        button(page, "Remove a.png").click()
    assert "--mask " in inkmill(cluster, "generate", "--model", "drawer", "--help").out


def test_a_model_that_only_edits_varies_a_result_with_it_as_the_reference_too(cluster, visit):
    omni = Omni(EDITOR).start()
    cluster.settings.update(family="qwen-image-edit", model=EDITOR)
    cluster.start_api()
    cluster.start_worker(upstream=omni.url)
    page = visit(cluster=cluster)
    choose(page, "images", "a.png", saved(SCENE))
    expect(button(page, "Remove a.png")).to_be_visible()
    page.locator("#field-prompt").fill("a kite")
    link = f"job:{generate(page)}/0"
    button(page, "Vary this").click()
    expect(page.locator("#field-strength")).to_be_visible()
    expect(page.get_by_role("button", name="Remove job:")).to_have_count(2)
    varied = cluster.get(generate(page))["input"]
    assert (varied["images"], varied["init_image"]) == ([link], link)
    omni.stop()


def test_a_result_is_edited_and_varied_by_a_model_that_can(cluster, visit, tmp_path):
    cluster.settings.update(model=make_checkpoint(tmp_path / "draw"), model_name="draw")
    cluster.start_api(more_models=f"speech=qwen3-tts:{VOICE},edit=qwen-image-edit:{EDITOR}")
    cluster.start_worker()
    page = visit(cluster=cluster)
    menu, prompt = page.get_by_label("Model", exact=True), page.locator("#field-prompt")
    fill(page, prompt="a kite")
    drawn = generate(page)
    prompt.fill("make it blue")
    for name, model in (("Edit this", "edit"), ("Restore it", "draw"), ("Restore it", "edit")):
        button(page, name).click()
        expect(menu).to_have_value(model)
        expect(prompt).to_have_value("make it blue")
        expect(page.locator(".references li")).to_have_count(int(model == "edit"))
    edit = cluster.get(generate(page))
    assert (edit["model"], edit["input"]["images"]) == ("edit", [f"job:{drawn}/0"])

    page.locator(f"#jobs a[href='#{drawn}']").click()
    menu.select_option("speech")
    expect(page.locator("#field-voice")).to_be_attached()
    prompt.fill("Hello.")
    button(page, "Vary this").click()
    expect(menu).to_have_value("draw")
    expect(prompt).to_have_value("a kite")
    expect(page.locator("#field-strength")).to_be_visible()


def test_the_fleet_explains_models_that_share_a_worker_fail_or_are_gone(service, visit):
    fleet = service.fleet()
    worker, load = fleet["workers"][0], fleet["models"]["sandbox"] | {"desired_workers": 1}
    fleet["workers"] = [
        worker | {"switch_seconds": 0.3},
        worker | {"model": "edit", "resident": False, "switch_seconds": 0.8},
        worker | {"model": "draw", "state": "failed", "fault": "<b>No weights."},
    ]
    gone = load | {"queued": 2, "ready_workers": 0}
    fleet["models"] = {"sandbox": load, "edit": load | {"counted_with": "sandbox"}, "gone": gone}
    listing = service.http.get("/v1/models").json()
    listing["data"].append(listing["data"][0] | {"id": "edit"})
    listed = []
    page = visit()
    page.route("**/v1/fleet", lambda route: route.fulfill(json=fleet))
    page.route("**/v1/models", lambda route: listed.append(1) or route.fulfill(json=listing))
    expect(page.locator("#field-prompt")).to_be_visible()
    page.reload()
    header = page.locator("#fleet-button")
    expect(header).to_have_text("2 models ready · 2 queued · draw failed to load")
    expect(header).to_have_attribute("data-health", "waiting")
    header.click()
    weights = ["resident", "away, back in 0.8 s", "\N{EN DASH}"]
    expect(page.locator("#fleet td[data-heading=Weights]")).to_have_text(weights)
    expect(page.locator("#fleet td[data-heading='Workers wanted']")).to_have_text(["1", "with sandbox", "1"])
    expect(page.locator("#fleet .notice")).to_have_text("draw failed to load: <b>No weights.")
    listed.clear()
    gone["queued"] = 3
    expect(header).to_contain_text("3 queued")
    expect(page.get_by_label("Model", exact=True).locator("option")).to_have_text(["sandbox", "edit"])
    assert listed == []


@pytest.mark.parametrize(
    ("status", "cause", "words"),
    [
        ("running", "waiting_for_model", "Waiting for its model"),
        ("queued", "model_not_loaded", "Waiting: its model failed to load"),
    ],
)
def test_a_job_that_waits_for_its_model_says_so(service, visit, status, cause, words):
    job = service.finish(service.submit())
    job |= {"id": "job_waits", "status": status, cause: True, "output": []}
    page = visit()
    page.route("**/v1/jobs/job_waits", lambda route: route.fulfill(json=job))
    expect(page.locator("#field-prompt")).to_be_visible()
    page.evaluate("location.hash = 'job_waits'")
    expect(page.locator("#caption-state")).to_have_text(words)
