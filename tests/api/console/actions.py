"""What a user does in the console, for the tests to share."""

import base64
import mimetypes
from concurrent.futures import ThreadPoolExecutor

from playwright.sync_api import expect


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def fill(page, **texts):
    for name, text in ({"resolution": 64, "num_inference_steps": 2} | texts).items():
        field = page.locator(f"#field-{name}")
        field.wait_for(state="attached")
        if not field.is_visible():
            page.get_by_text("More settings").click()
        field.fill(str(text))


def generate(page):
    """Send the form, and return the job's id once the page shows it."""
    with page.expect_response(lambda response: response.request.method == "POST") as answer:
        page.keyboard.press("Control+Enter")
    job_id = answer.value.json()["id"]
    page.wait_for_url(f"**#{job_id}")
    return job_id


def new_key(service, **quota):
    with ThreadPoolExecutor() as pool:  # Playwright holds this thread's event loop
        return pool.submit(service.create_key, **quota).result()


def choose(page, field, name, data):
    """Attach a file to a field, using the keyboard."""
    with page.expect_file_chooser() as chooser:
        page.locator(f"#field-{field}").press("Enter")
    chooser.value.set_files({"name": name, "mimeType": mimetypes.guess_type(name)[0], "buffer": data})


def spot(page, x, y):
    canvas = page.locator("#painter-canvas")
    canvas.wait_for()
    box = canvas.bounding_box()
    return {"x": box["x"] + x * box["width"], "y": box["y"] + y * box["height"]}


def drag(page, start, end):
    page.mouse.move(**spot(page, *start))
    page.mouse.down()
    page.mouse.move(**spot(page, *end), steps=3)
    page.mouse.up()


def kept_mask(page):
    button(page, "Use this mask").click()
    expect(page.locator("#painter")).to_be_hidden()
    page.evaluate("new Promise(requestAnimationFrame)")
    return base64.b64decode(page.locator(".mask img").get_attribute("src").partition(",")[2])


def another_tab(page):
    tab = page.context.new_page()
    tab.goto(page.url)
    expect(tab.locator("#field-prompt")).to_be_visible()
    return tab
