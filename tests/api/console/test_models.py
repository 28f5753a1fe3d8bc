from playwright.sync_api import expect

from harness.omni import Omni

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
