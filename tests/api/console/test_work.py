"""Nothing that was typed, attached or painted is lost, and nothing is paid for twice."""

import base64

import numpy as np
from playwright.sync_api import expect

from tests.api.console.actions import another_tab, button, choose, drag, fill, generate, kept_mask, new_key
from tests.pipeline.pictures.forms import SCENE, saved

COUNT_STORED_BYTES = """() => {
  window.stored = 0;
  for (const [kind, name, place] of [[IDBObjectStore, "put", 0], [Storage, "setItem", 1]]) {
    const store = kind.prototype[name];
    kind.prototype[name] = function (...values) {
      window.stored += JSON.stringify(values[place]).length;
      return store.apply(this, values);
    };
  }
}"""


def test_a_double_click_or_a_lost_answer_makes_one_job(service, visit):
    key = new_key(service)
    page = visit(key)
    fill(page, prompt="a kite")
    button(page, "Generate").dblclick(delay=100)
    expect(page.locator("#download")).to_be_visible()

    def lose_the_answer(route):
        route.fetch()
        route.abort()

    page.route("**/v1/jobs", lose_the_answer, times=1)
    button(page, "Generate").click()
    expect(page.locator("#refusal")).to_have_text("The service did not answer.")
    page.reload()
    expect(page.locator("#field-prompt")).to_have_value("a kite")
    service.finish(generate(page))
    assert len(service.client(key).get("/v1/jobs").json()["data"]) == 2


def test_edit_this_keeps_the_words_that_were_not_yet_sent_even_on_a_slow_link(service, visit):
    page = visit(new_key(service))
    fill(page, prompt="a kite", seed=4)
    job = service.finish(generate(page))
    page.goto(f"{service.url}/#")
    page.reload()
    fill(page, prompt="make it blue")
    choose(page, "images", "style.png", saved(SCENE))
    page.route(f"**/v1/jobs/{job['id']}", lambda route: None)
    page.locator("#jobs a").click()
    button(page, "Edit this").click()
    expect(page.locator(".references li")).to_have_attribute("title", f"job:{job['id']}/0")
    expect(page.locator("#field-prompt")).to_have_value("make it blue")
    expect(page.locator("#field-seed")).to_have_value("")
    page.locator("#field-prompt").fill("typed since")
    button(page, "Restore it").click()
    expect(page.locator("#field-seed")).to_have_value("4")
    expect(page.locator(".references li")).to_have_count(1)
    button(page, "Restore it").click()
    expect(page.locator("#field-prompt")).to_have_value("typed since")


def test_edit_this_makes_the_picture_the_only_reference(service, visit):
    page = visit(new_key(service))
    fill(page, prompt="a kite", n=2)
    older = service.finish(generate(page))
    choose(page, "images", "photo.png", saved(SCENE))
    expect(page.locator(".references li")).to_have_count(1)
    service.finish(generate(page))
    page.locator(f"#jobs a[href='#{older['id']}']").click()
    for variant in (1, 0):
        page.get_by_role("button", name=f"Variant {variant + 1} of 2").click()
        button(page, "Edit this").click()
        expect(page.locator(".references li")).to_have_attribute("title", f"job:{older['id']}/{variant}")


def test_deleting_a_job_asks_about_the_file_at_its_destination_and_keeps_the_focus(service, visit):
    key = new_key(service)
    page = visit(key)
    for name, goes in (("stays", False), ("goes", True)):
        body = {
            "input": {"prompt": "a", "resolution": 64, "num_inference_steps": 1},
            "destination": f"{name}.png",
        }
        job = service.finish(service.client(key).post("/v1/jobs", json=body).json())
        page.locator(f"#jobs a[href='#{job['id']}']").click()
        button(page, "Delete").press("Enter")
        page.get_by_label(f"Also delete {name}.png").set_checked(goes)
        button(page, "Delete the job").press("Enter")
        expect(page.locator("#jobs a")).to_have_count(0)
        expect(page.locator("#result")).to_be_focused()
        assert bool(service.stored(f"/{name}.png")) != goes


def test_code_for_two_uploads_of_one_name_holds_both(visit):
    page = visit()
    files = [saved(SCENE), saved(SCENE + 1)]
    for count, data in enumerate(files, start=1):
        choose(page, "images", "photo.png", data)
        expect(page.locator(".references li")).to_have_count(count)
    button(page, "Copy as code").click()
    for language in ("Python", "curl"):
        page.get_by_label(language).check()
        button(page, "Copy").click()
        expect(button(page, "Copied")).to_be_visible()
        code = page.evaluate("navigator.clipboard.readText()")
        assert all(base64.b64encode(data).decode() in code for data in files)


def test_the_painter_loses_no_stroke_and_reuse_gives_the_same_request(service, visit):
    page = visit()
    fill(page, prompt="make it blue")
    choose(page, "images", "photo.png", saved(SCENE))
    button(page, "Paint a mask").click()
    drag(page, (0.2, 0.2), (0.2, 0.6))
    button(page, "Clear").click()
    page.keyboard.press("Escape")
    button(page, "Paint a mask").click()
    button(page, "Undo").click()
    kept_mask(page)
    job = service.finish(generate(page))

    button(page, "Remove photo.png").click()
    fill(page, prompt="something else")
    page.reload()
    button(page, "Reuse").click()
    expect(button(page, "Remove mask.png")).to_be_visible()
    assert service.finish(generate(page))["input"] == job["input"]


def test_a_picked_variant_is_kept_reused_saved_and_dragged(service, visit):
    page = visit(new_key(service))
    fill(page, prompt="a kite", n=4, aspect_ratio="16:9", resolution=128)
    job = service.finish(generate(page))
    page.get_by_role("button", name="Variant 3 of 4").click()
    page.reload()
    expect(page.get_by_role("button", name="Variant 3 of 4")).to_have_attribute("aria-pressed", "true")
    with page.expect_download() as download:  # This store is S3, on another origin.
        page.get_by_role("link", name="Download").click()
    assert download.value.path().read_bytes() == service.download(job, 2)

    button(page, "Reuse").click()
    for name, text in {
        "seed": job["output"][2]["seed"],
        "aspect_ratio": "16:9",
        "width": "",
        "n": "",
    }.items():
        expect(page.locator(f"#field-{name}")).to_have_value(str(text))
    page.locator("#jobs img").drag_to(page.locator("#field-images"))
    expect(page.locator(".references li")).to_have_attribute("title", f"job:{job['id']}/0")


def test_typing_stores_no_photo_again_and_each_tab_keeps_its_own_form(service, visit):
    page = visit(new_key(service))
    noise = np.random.default_rng(0).integers(0, 256, (500, 500, 3), np.uint8)
    choose(page, "images", "large.png", saved(noise))
    expect(page.locator(".references img")).to_have_js_property("naturalWidth", 500)
    page.evaluate(COUNT_STORED_BYTES)
    page.locator("#field-prompt").clear()
    page.locator("#field-prompt").press_sequentially("the first tab")
    assert 0 < page.evaluate("stored") < 100_000

    another_tab(page).locator("#field-prompt").fill("the second tab")
    page.reload()
    expect(page.locator("#field-prompt")).to_have_value("the first tab")
    expect(button(page, "Remove large.png")).to_be_visible()


def test_a_file_that_is_no_picture_is_named_at_once_and_in_view_on_a_phone(service, visit):
    page = visit(viewport={"width": 360, "height": 740}, is_mobile=True)
    fill(page, prompt="make it blue")
    choose(page, "images", "scan.tiff", saved(SCENE, "TIFF"))  # The service reads it, though no browser does.
    choose(page, "images", "notes.txt", b"Buy milk.")
    expect(page.locator(".references .refused")).to_have_text("notes.txt\N{MULTIPLICATION SIGN}")
    expect(page.locator("#fields").get_by_role("alert")).to_contain_text("notes.txt is text")
    button(page, "Generate").click()
    expect(page.locator("#refusal")).to_contain_text("notes.txt is text")
    expect(page.locator("#refusal")).to_be_in_viewport(ratio=1)
    button(page, "Remove notes.txt").click()
    expect(page.get_by_role("alert")).to_have_count(0)

    page.locator("#fleet-button").click()
    expect(page.locator("#fleet td").first).to_be_visible()
    assert page.locator("#fleet").evaluate("(fleet) => fleet.scrollWidth <= fleet.clientWidth")
