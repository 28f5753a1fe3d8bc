"""The page stays true to the service, through floods, stalls, deletions and lapsed links."""

import re

from playwright.sync_api import expect

from harness.sounds import wav
from tests.api.console.actions import another_tab, button, fill, generate, new_key

# A browser does this to a page that has had no click, but it takes each of Playwright's calls for one.
FORBID_SOUND_AT_FIRST = """
AudioContext = class extends AudioContext {
  constructor(options) {
    super(options);
    window.sound = this;
    this.suspend();
  }
}"""


def test_a_flood_of_jobs_is_listed_whole_and_a_group_shows_its_progress(puppet, visit):
    key = new_key(puppet)
    http = puppet.client(key)
    page = visit(key, puppet)
    expect(page.locator("#no-jobs")).to_be_visible()
    expect(page.locator("#fleet-button")).to_contain_text("workers")
    bodies = [{"input": {"prompt": f"line {number:03}."}, "group": "book/1"} for number in range(119)]
    jobs = [http.post("/v1/jobs", json=body).json() for body in bodies]
    expect(page.locator("#jobs a[data-status=queued]")).to_have_count(119)
    expect(page.locator("#jobs h3").first).to_have_text(re.compile(r"\d{4}"))

    http.post(f"/v1/jobs/{jobs[0]['id']}/cancel")
    page.locator(f"#jobs a[href='#{jobs[-1]['id']}']").click()
    expect(page.locator("#group-state")).to_contain_text("Group book/1: 1 of 119 ended")
    page.once("dialog", lambda dialog: dialog.accept())
    button(page, "Cancel the group").click()
    expect(page.locator("#jobs a[data-status=canceled]")).to_have_count(119)

    page.reload()
    expect(page.locator("#jobs a")).to_have_count(24)
    page.get_by_label("Search the history").fill("CANCELED 018.")
    button(page, "Search older").click()
    expect(page.locator("#older")).to_be_hidden()
    expect(page.locator("#jobs a")).to_be_focused()
    expect(page.locator("#jobs a")).to_have_attribute("href", f"#{jobs[18]['id']}")


def test_a_stalled_stream_or_fleet_is_made_up_for_or_reported(puppet, visit):
    page = visit(cluster=puppet)
    page.route("**/events", lambda route: None)
    page.locator("#field-prompt").fill("Hello.")
    job_id = generate(page)
    cancel = button(page, "Cancel").bounding_box()
    puppet.http.post(f"/v1/jobs/{job_id}/cancel")
    expect(page.get_by_role("status")).to_have_text("Canceled")
    delete = button(page, "Delete").bounding_box()
    assert delete["x"] + delete["width"] < cancel["x"]

    page.route("**/v1/fleet", lambda route: None)
    page.locator("#fleet-button").click()
    expect(page.locator("#fleet")).to_have_text("Not connected")
    page.unroute("**/v1/fleet")
    expect(page.locator("#fleet").get_by_role("cell", name="narrator")).to_be_visible()


def test_a_deleted_job_goes_from_every_tab_and_a_lapsed_link_is_renewed(service, visit):
    key = new_key(service)
    page = visit(key)
    fill(page, prompt="a kite")
    first = service.finish(generate(page))
    second = service.finish(generate(page))
    tab = another_tab(page)
    expect(tab.locator("#stage .tile")).to_be_visible()
    service.http.delete(f"/v1/jobs/{second['id']}")
    for each in (page, tab):
        expect(each.locator("#jobs a")).to_have_count(1)
        expect(each.locator("#stage .tile")).to_have_count(0)

    page.route(re.compile(f"{first['id']}/.*Expires"), lambda route: route.fulfill(status=403), times=1)
    with page.expect_response(lambda response: response.status == 403):
        page.reload()
    expect(page.locator("#jobs img")).to_have_js_property("naturalWidth", 64)


def test_speech_is_heard_while_it_is_made_and_the_player_then_takes_it_over(puppet, visit):
    page = visit(cluster=puppet)
    page.locator("#field-prompt").fill("Hello.")
    generate(page)
    sound = wav(1, seconds=40)
    claim = puppet.claim()
    claim.play(sound[: len(sound) // 2 + 1])
    expect(page.locator("#stage h2")).to_have_text("Playing as it is made")
    page.add_init_script(FORBID_SOUND_AT_FIRST)
    page.reload()
    button(page, "Listen").click()
    expect(button(page, "Pause")).to_be_visible()
    page.wait_for_function("() => sound.currentTime > 0.8")

    claim.succeed(sound)
    player = page.locator("#stage audio")
    expect(player).to_have_js_property("paused", False)
    page.wait_for_function("() => sound.state === 'closed'")
    page.wait_for_function("() => document.getElementById('sound').played.length > 0")
    assert player.evaluate("(player) => player.played.start(0)") > 0.5


def test_canceling_a_group_lets_no_more_of_a_batch_join(puppet, visit):
    key = new_key(puppet)
    http, body = puppet.client(key), {"input": {"prompt": "A line."}, "group": "batch"}
    job = http.post("/v1/jobs", json=body).json()
    puppet.cancel(job)
    page = visit(key, puppet)
    page.locator(f"#jobs a[href='#{job['id']}']").click()
    expect(page.locator("#group-state")).to_contain_text("1 of 1 ended (1 canceled), and more may join")
    page.once("dialog", lambda dialog: dialog.accept())
    button(page, "Cancel the group").click()
    expect(button(page, "Cancel the group")).to_be_hidden()
    assert http.post("/v1/jobs", json=body).json()["error"]["code"] == "group_closed"
