import base64
import json
import os
import re
import subprocess
import sys

from playwright.sync_api import expect

from tests.api.console.actions import button, choose, fill, generate, new_key
from tests.pipeline.pictures.forms import SCENE, saved

PASS_FILE = """([type, base64]) => {
  const files = new DataTransfer();
  files.items.add(new File([Uint8Array.from(atob(base64), (c) => c.charCodeAt(0))], `${type}.png`));
  const init = { bubbles: true, cancelable: true, clipboardData: files, dataTransfer: files };
  document.body.dispatchEvent(new (type === "paste" ? ClipboardEvent : DragEvent)(type, init));
}"""


def test_a_picture_forms_survives_a_refresh_and_is_edited_again(service, visit):
    page = visit()
    prompt = "[slow] <img src=x onerror=alert(1)> a red star on a transparent background"
    fill(page, prompt=prompt, num_inference_steps=25, seed=2**62 + 1)
    first = generate(page)
    expect(page.locator(".forming img")).to_have_attribute("src", re.compile("^data:image/"))
    page.reload()
    expect(page.locator("#field-prompt")).to_have_value(prompt)
    expect(page.get_by_role("status")).to_contain_text(f"seed {2**62 + 1}")
    expect(page.locator("#caption-prompt")).to_have_text(prompt)
    expect(page.locator("#stage img")).to_have_js_property("naturalWidth", 64)
    expect(page.locator("#stage img")).to_have_css("background-image", re.compile("conic-gradient"))

    button(page, "Edit this").click()
    expect(page.locator(".references img")).to_have_js_property("naturalWidth", 64)
    fill(page, prompt="make it blue")
    edit = service.finish(generate(page))
    assert edit["input"]["images"] == [f"job:{first}/0"]

    page.locator(f"#jobs a[href='#{first}']").click()
    expect(page.locator("#caption-prompt")).to_have_text(prompt)
    button(page, "Reuse").click()
    expect(page.locator("#field-seed")).to_have_value(str(2**62 + 1))
    button(page, "Delete").click()
    button(page, "Delete the job").click()
    expect(page.locator(f"#jobs a[href='#{first}']")).to_have_count(0)
    assert service.http.get(f"/v1/jobs/{first}").status_code == 404


def test_references_are_dropped_pasted_or_chosen_and_the_copied_code_runs(service, visit, tmp_path):
    page = visit()
    prompt = """it's "$HOME" `id` \\ \n JSON\n é"""
    fill(page, prompt=prompt, seed=5)
    plain = service.finish(generate(page))

    def copied(language):
        button(page, "Copy as code").click()
        page.get_by_label(language).check()
        button(page, "Copy").click()
        expect(button(page, "Copied")).to_be_visible()
        page.keyboard.press("Escape")
        code = page.evaluate("navigator.clipboard.readText()")
        assert service.key not in code
        command = ["sh" if language == "curl" else sys.executable, "-c", code]
        return subprocess.check_output(
            command, cwd=tmp_path, env=os.environ | {"INKMILL_API_KEY": service.key}
        )

    assert json.loads(copied("curl"))["input"] == plain["input"]
    for turn, name in enumerate(("drop", "paste", "it's chosen")):
        data = saved(SCENE + turn)
        if name != "paste":  # A pasted picture is no file.
            (tmp_path / f"{name}.png").write_bytes(data)
        if turn < 2:
            page.evaluate(PASS_FILE, [name, base64.b64encode(data).decode()])
        else:
            page.locator("input[type=file]").first.set_input_files(tmp_path / f"{name}.png")
        expect(page.locator(".references li")).to_have_count(turn + 1)
    edit = service.finish(generate(page))
    page.reload()
    expect(page.locator(".references li")).to_have_count(3)
    assert len(set(edit["input"]["images"])) == 3
    assert json.loads(copied("curl"))["input"] == edit["input"]
    assert (tmp_path / "result.png").read_bytes() == service.download(edit)
    copied("Python")
    assert [path.read_bytes() for path in tmp_path.glob("job_*.png")] == [service.download(edit)]


def test_a_refusal_leads_to_its_field_and_a_job_can_be_canceled(service, visit):
    page = visit("wrong")
    expect(page.get_by_text("That key was not accepted.")).to_be_visible()
    page.locator("#key").fill(service.key)
    page.keyboard.press("Enter")
    fill(page, prompt="[slow]", num_inference_steps=999)
    button(page, "Generate").click()
    expect(page.locator("#refusal")).to_contain_text("Inference steps is 999")
    expect(page.locator("#field-num_inference_steps")).to_be_focused()

    fill(page, num_inference_steps=200)
    job_id = generate(page)
    button(page, "Cancel").click()
    expect(page.get_by_role("status")).to_have_text("Canceled")
    assert service.get(job_id)["status"] == "canceled"
    page.locator("#fleet-button").click()
    expect(page.get_by_role("cell", name=service.fleet()["workers"][0]["id"])).to_be_visible()


def test_times_are_given_in_hours_and_minutes(service, visit):
    job, fleet = service.finish(service.submit()), service.fleet()
    job["timings"]["total_seconds"] = 125.4
    fleet["models"]["sandbox"]["backlog_seconds"] = 7510
    page = visit(new_key(service))
    page.route(f"**/v1/jobs/{job['id']}", lambda route: route.fulfill(json=job))
    page.route("**/v1/fleet", lambda route: route.fulfill(json=fleet))
    expect(page.locator("#field-prompt")).to_be_visible()
    page.goto(f"{service.url}/#{job['id']}")
    expect(page.get_by_role("status")).to_contain_text("· 2 min 5 s")
    page.locator("#fleet-button").click()
    expect(page.get_by_role("cell", name="2 h 5 min")).to_be_visible()


def test_the_form_follows_whatever_the_model_declares(service, visit):
    listing = service.http.get("/v1/models").json()
    declared = listing["data"][0]["input_schema"]["properties"]
    page = visit()
    offered = [name for name, marks in declared.items() if not {"x-alias", "x-unavailable"} & marks.keys()]
    offered.remove("loras")  # This key has none to choose from.
    expect(page.locator("#fields .field")).to_have_count(len(offered))
    expect(page.locator("#field-rewrite, #field-loras")).to_have_count(0)

    declared.clear()
    declared["voice"] = {"anyOf": [{"enum": ["low", "high"]}, {"type": "null"}]}
    declared["loud"] = {"type": "boolean", "default": False}
    page.route("**/v1/models", lambda route: route.fulfill(json=listing))
    page.reload()
    page.get_by_label("Voice", exact=True).select_option("high")
    page.get_by_label("Loud").select_option("true")
    with page.expect_request(lambda request: request.method == "POST") as sent:
        button(page, "Generate").click()
    assert sent.value.post_data_json["input"] == {"voice": "high", "loud": True}


def test_it_fits_a_phone_and_works_from_the_keyboard_alone(service, visit):
    page = visit(new_key(service), viewport={"width": 360, "height": 740}, is_mobile=True)
    expect(page.locator("#field-prompt")).to_be_visible()
    expect(button(page, "Generate")).to_be_in_viewport(ratio=1)

    def tab_to(selector):
        for _ in range(40):
            page.keyboard.press("Tab")
            if page.evaluate("(selector) => document.activeElement.matches(selector)", selector):
                return
        raise AssertionError(f"Tab never reached {selector}")

    tab_to("#field-prompt")
    page.keyboard.insert_text("unbroken" * 30)
    tab_to("#field-num_inference_steps")
    page.keyboard.type("1\n")
    expect(page.locator("#stage .tile:not(.forming) img")).to_be_in_viewport(ratio=0.9)
    expect(page.locator("#jobs a")).to_have_count(1)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    tab_to("#edit")
    page.keyboard.press("Enter")
    expect(page.locator("#field-prompt")).to_be_focused()
    expect(page.locator(".references li")).to_have_count(1)


def test_the_page_of_routes_needs_no_other_host(service, visit):
    page = visit()
    page.goto(f"{service.url}/docs")
    page.get_by_text("Check Job").click()
    expect(page.get_by_text('"a red kite"').first).to_be_visible()


def test_a_phone_shows_the_refused_field_and_then_the_forming_jobs_cancel_button(service, visit):
    page = visit(viewport={"width": 375, "height": 720}, is_mobile=True)
    fill(page, prompt="[slow] make it blue", num_inference_steps=999)
    choose(page, "images", "photo.png", saved(SCENE))
    expect(button(page, "Paint a mask")).to_be_attached()
    page.evaluate("scrollTo(0, 0)")
    page.keyboard.press("Control+Enter")
    expect(page.locator("#refusal")).to_be_in_viewport(ratio=1)
    field = page.locator("#field-num_inference_steps").bounding_box()
    assert 0 < field["y"] < page.locator("#send").bounding_box()["y"] - field["height"]

    fill(page, num_inference_steps=200)
    job_id = generate(page)
    expect(page.locator(".forming img")).to_be_visible()
    expect(button(page, "Cancel")).to_be_in_viewport(ratio=1, timeout=5000)
    service.cancel({"id": job_id})
