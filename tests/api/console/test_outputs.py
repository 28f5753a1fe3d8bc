"""The mask painter, adapters, text and audio."""

import numpy as np
import pytest
from PIL import ExifTags, Image
from playwright.sync_api import expect

from harness.sounds import wav
from tests.api.console.actions import button, choose, drag, fill, generate, kept_mask, new_key, spot
from tests.pipeline.pictures.forms import decoded, saved


def test_a_mask_painted_over_a_result_confines_the_edit_and_goes_with_its_picture(service, visit):
    page = visit()
    fill(page, prompt="a red circle and a green square on a white background", resolution=128, seed=1)
    expect(button(page, "Paint a mask")).to_be_hidden()
    before = decoded(service.download(service.finish(generate(page))))
    button(page, "Edit this").click()
    button(page, "Paint a mask").click()
    expect(button(page, "Use this mask")).to_be_disabled()
    page.get_by_label("Brush").fill("40")
    drag(page, (0.25, 0.1), (0.25, 0.9))
    drag(page, (0.8, 0.5), (0.9, 0.5))
    button(page, "Undo").click()
    page.get_by_label("Erase").check()
    drag(page, (0.25, 0.99), (0.25, 0.99))
    mask = decoded(kept_mask(page))
    assert (mask.shape, mask[..., 3].min()) == ((128, 128, 4), 255)
    assert [mask[y, x, 0] for x, y in ((32, 64), (110, 64), (32, 120))] == [255, 0, 0]

    fill(page, prompt="make it blue", resolution=128)
    page.reload()
    expect(page.locator(".mask img")).to_be_visible()
    edit = service.finish(generate(page))
    changed = (decoded(service.download(edit)) != before).any(axis=-1)
    assert (edit["warnings"], changed[:, :50].any(), changed[mask[..., 0] < 128].any()) == ([], True, False)
    page.get_by_role("button", name="Remove job:").click()
    expect(page.locator(".mask img")).to_have_count(0)
    expect(button(page, "Paint a mask")).to_be_hidden()


@pytest.mark.parametrize("form", ["JPEG", "WEBP", "TIFF"])
def test_a_finger_paints_a_photo_as_a_job_reads_it_and_the_keyboard_gives_a_file(service, visit, form):
    page = visit(viewport={"width": 360, "height": 740}, is_mobile=True, has_touch=True)
    fill(page, prompt="make it blue")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # stored on its side, as a phone does
    choose(page, "images", "photo.jpg", saved(np.zeros((60, 120, 3), np.uint8), form, exif=exif))
    button(page, "Paint a mask").tap()
    expect(page.locator("#painter-canvas")).to_be_in_viewport(ratio=1)
    screen = page.context.new_cdp_session(page)
    for kind, heights in (
        ("touchStart", [0.1]),
        ("touchMove", [0.25]),
        ("touchMove", [0.4]),
        ("touchEnd", []),
    ):
        points = [spot(page, 0.5, y) for y in heights]
        screen.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    data = kept_mask(page)
    assert (decoded(data).shape[:2], list(decoded(data)[[13, 47, 90], 30, 0])) == ((120, 60), [255, 255, 0])
    painted = service.finish(generate(page))

    button(page, "Remove mask.png").press("Enter")
    choose(page, "mask", "mine.png", data)
    expect(button(page, "Remove mine.png")).to_be_visible()
    assert service.finish(generate(page))["input"]["mask"] == painted["input"]["mask"]


def test_a_result_is_varied_and_extended_with_the_fields_in_view(service, visit):
    page = visit(new_key(service))
    fill(page, prompt="a kite")
    expect(page.locator("#field-strength:visible, #field-extend:visible")).to_have_count(0)
    first = service.finish(generate(page))
    button(page, "Vary this").click()
    page.locator("#field-strength").fill("0.5")
    fill(page)
    varied = service.finish(generate(page))["input"]
    assert (varied["prompt"], varied["init_image"], varied["strength"]) == (
        "a kite",
        f"job:{first['id']}/0",
        0.5,
    )
    button(page, "Edit this").click()
    page.locator("#field-extend").fill("2:1")
    fill(page, prompt="a field")
    [output] = service.finish(generate(page))["output"]
    assert (output["width"], output["height"]) == (128, 64)


def test_a_keys_own_lora_is_uploaded_and_joins_the_menu(writer, visit):
    page = visit(new_key(writer), writer)
    button(page, "Library").click()
    form = page.get_by_role("form", name="A new LoRA")
    form.get_by_label("Name").fill("mine")
    form.get_by_label("File").set_input_files(next(writer.folder.rglob("chalk.safetensors")))
    button(page, "Upload the LoRA").click()
    expect(button(page, "Delete mine")).to_be_visible()
    expect(page.locator("#library-dialog")).to_have_attribute("aria-busy", "false")
    page.keyboard.press("Escape")
    page.get_by_text("More settings").click()
    page.locator("#field-loras").click()
    page.get_by_label("loras 1 name").select_option("mine")


def test_each_variant_is_seen_forming(service, visit):
    page = visit()
    fill(page, prompt="[slow] a kite", n=4, num_inference_steps=200)
    job_id = generate(page)
    expect(page.locator(".forming img[src]")).to_have_count(4)
    service.cancel({"id": job_id})


def test_a_models_reasoning_and_a_speechs_captions_have_their_place(puppet, visit):
    page = visit(cluster=puppet)
    page.locator("#field-prompt").fill("Hello.")
    job_id = generate(page)
    puppet.claim().succeed(wav(1), sentences=[{"text": "Hello.", "start": 0, "end": 0.5}])
    with page.expect_download() as download:
        button(page, "Captions").click()
    assert download.value.path().read_text() == "WEBVTT\n\n00:00:00.000 --> 00:00:00.500\nHello.\n"

    job = puppet.get(job_id) | {"text": "First, the sky."}
    job["input"]["bot_task"] = "think_recaption"
    page.route(f"**/v1/jobs/{job_id}", lambda route: route.fulfill(json=job))
    page.route("**/v1/jobs?*", lambda route: route.fulfill(json={"data": [job], "next": None}))
    page.get_by_text("The model's reasoning").click()
    expect(page.locator("#written-text")).to_have_text("First, the sky.")


def test_adapters_are_picked_by_name_and_the_model_is_seen_writing(writer, visit):
    page = visit(cluster=writer)
    page.get_by_text("More settings").click()
    page.locator("#field-loras").click()
    page.get_by_label("loras 1 name").select_option("styles/chalk")
    page.get_by_label("loras 1 scale").fill("0,5")
    page.locator("#field-rewrite").select_option("recaption")
    fill(page, prompt="a kite", max_tokens=5)
    job = writer.finish(generate(page))
    assert job["input"]["loras"] == [{"name": "styles/chalk", "scale": 0.5}]
    expect(page.locator("#written-text")).to_have_js_property("textContent", job["revised_prompt"])
    button(page, "Remove loras 1").click()
    button(page, "Reuse").click()
    expect(page.get_by_label("loras 1 name")).to_have_value("styles/chalk")


def test_reusing_a_text_job_fills_in_only_what_it_used(writer, visit):
    job = writer.finish(writer.submit(prompt="Why?", output="text", max_tokens=2))
    page = visit(cluster=writer)
    page.locator(f"#jobs a[href='#{job['id']}']").click()
    with page.expect_response("**/v1/jobs/check"):
        button(page, "Reuse").click()
    expect(page.locator("#field-width")).to_have_value("")
    again = writer.finish(generate(page))
    assert (again["text"], again["warnings"]) == (job["text"], [])


def test_a_picture_cannot_be_edited_or_varied_where_no_model_can(service, visit):
    job = service.finish(service.submit())
    listing = {"data": [{"id": "mute", "input_schema": {"properties": {"prompt": {"type": "string"}}}}]}
    page = visit()
    page.locator(f"#jobs a[href='#{job['id']}']").click()
    expect(button(page, "Edit this")).to_be_visible()
    page.route("**/v1/models", lambda route: route.fulfill(json=listing))
    page.reload()
    expect(button(page, "Reuse")).to_be_visible()
    expect(page.locator("#edit:visible, #vary:visible")).to_have_count(0)


def test_a_space_is_a_negative_prompt_and_a_lapsed_link_still_downloads(writer, visit):
    page = visit(cluster=writer)
    page.get_by_text("More settings").click()
    fill(page, prompt="a kite", negative_prompt=" ")
    job = writer.finish(generate(page))
    assert job["input"]["negative_prompt"] == " "
    link = page.get_by_role("link", name="Download")
    link.evaluate("(link) => link.href += '0'")
    with page.expect_download() as download:
        link.click()
    assert download.value.path().read_bytes() == writer.download(job)


def test_text_is_shown_as_it_comes_and_audio_is_played(puppet, visit):
    page = visit(cluster=puppet)
    page.locator("#field-prompt").fill("Hello.")
    choose(page, "sample", "me.wav", wav(1, seconds=1))
    expect(page.locator(".references audio")).to_have_js_property("duration", 1)
    spoken = generate(page)
    puppet.claim().succeed(wav(2))
    expect(page.locator("#stage audio")).to_have_js_property("duration", 0.5)
    expect(page.locator(f"#jobs a[href='#{spoken}']")).to_have_text("♪ Hello.")
    expect(button(page, "Edit this")).to_be_hidden()

    page.get_by_label("Output", exact=True).select_option("text")
    generate(page)
    claim = puppet.claim()
    claim.text = "<b>Once</b>"
    expect(page.locator("#stage")).to_have_text("<b>Once</b>")
    expect(page.get_by_role("status")).to_contain_text("Writing")
    claim.answer("<b>Once</b> upon a time")
    expect(page.locator("#stage")).to_have_text("<b>Once</b> upon a time")
    expect(page.get_by_role("link", name="Download")).to_be_visible()
