"""Nothing that was typed, attached or painted is lost, and nothing is paid for twice."""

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
KEEP_AS_THE_FIRST_RELEASE_DID = """() => new Promise((resolve) => {
  indexedDB.open("inkmill").onsuccess = ({ target }) => {
    const drafts = target.result.transaction("drafts", "readwrite").objectStore("drafts");
    drafts.put({ prompt: "from before" }, "sandbox").onsuccess = resolve;
  };
})"""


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


def test_edit_this_keeps_what_was_not_yet_sent_even_on_a_slow_link(service, visit):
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
    expect(page.locator(".references li")).to_have_count(2)
    expect(page.locator(".references li").first).to_have_attribute("title", f"job:{job['id']}/0")
    expect(page.locator("#field-prompt")).to_have_value("make it blue")
    expect(page.locator("#field-seed")).to_have_value("")
    page.locator("#field-prompt").fill("typed since")
    button(page, "Restore it").click()
    expect(page.locator("#field-seed")).to_have_value("4")
    expect(page.locator(".references li")).to_have_count(1)
    button(page, "Restore it").click()
    expect(page.locator("#field-prompt")).to_have_value("typed since")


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
    expect(page.locator("#field-prompt")).to_be_visible()
    page.evaluate(KEEP_AS_THE_FIRST_RELEASE_DID)
    page.reload()
    expect(page.locator("#field-prompt")).to_have_value("from before")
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
