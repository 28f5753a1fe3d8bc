from playwright.sync_api import expect

from harness.omni import Omni
from harness.random_qwen_image import make_checkpoint
from harness.sounds import wav
from tests.api.console.actions import button, choose, generate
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


def test_the_fleet_says_which_models_are_resident(service, visit):
    fleet = service.fleet()
    fleet["workers"].append(fleet["workers"][0] | {"model": "edit", "switch_seconds": 0.8})
    page = visit()
    page.route("**/v1/fleet", lambda route: route.fulfill(json=fleet))
    page.locator("#fleet-button").click()
    expect(page.locator("#fleet td[data-heading=Weights]")).to_have_text(["resident", "away, back in 0.8 s"])
