"""Signing in and out, and what each key may see of another's work."""

import re

import pytest
from playwright.sync_api import expect

from tests.api.console.actions import another_tab, button, choose, fill, generate, new_key
from tests.pipeline.pictures.forms import SCENE, saved

ALL_THAT_IS_STORED = """() => new Promise((resolve) => {
  indexedDB.open("inkmill").onsuccess = ({ target }) => {
    const all = target.result.transaction("drafts").objectStore("drafts").getAll();
    all.onsuccess = () => resolve(JSON.stringify([all.result, localStorage, sessionStorage]));
  };
})"""


def sign_in(page, key):
    if not page.locator("#key").is_visible():
        button(page, "Key").click()
    page.locator("#key").fill(key)
    page.keyboard.press("Enter")


def expect_nothing_kept(page):
    expect(page.locator("#field-prompt")).to_have_value("")
    expect(page.locator("#jobs a, .references li, #stage .tile")).to_have_count(0)
    assert not re.search(r"a secret|secret\.png|;base64,", page.content())


def test_a_second_key_sees_nothing_of_the_first_whose_form_waits_for_its_return(service, visit):
    first = new_key(service)
    page = visit(first)
    fill(page, prompt="a secret")
    choose(page, "images", "secret.png", saved(SCENE))
    expect(page.locator(".references li")).to_have_count(1)
    button(page, "Paint a mask").click()
    expect(page.locator("#painter")).to_be_visible()
    page.keyboard.press("Escape")
    service.finish(generate(page))
    tab = another_tab(page)
    expect(tab.locator("#jobs a")).to_have_count(1)

    sign_in(page, new_key(service))
    expect_nothing_kept(page)
    expect_nothing_kept(tab)
    page.reload()
    expect_nothing_kept(page)

    sign_in(page, first)
    expect(page.locator("#field-prompt")).to_have_value("a secret")
    expect(button(page, "Remove secret.png")).to_be_visible()


def test_a_slip_keeps_the_working_key_and_signing_out_clears_every_tab(service, visit):
    key = new_key(service)
    page = visit(key)
    fill(page, prompt="a secret")
    tab = another_tab(page)
    for typed, words in (("", "Paste a key first.$"), ("typo", "This API key is not valid.$")):
        sign_in(page, typed)
        expect(page.locator("#key-refusal")).to_have_text(re.compile(words))
        expect(page.locator("#key-owner")).to_have_text("Signed in as test.")
    button(page, "Sign out").click()
    for each in (page, tab):
        expect(each.locator("#fleet-button")).to_have_text("Needs a key")
        assert not re.search(f"secret|{key}", each.evaluate("JSON.stringify([localStorage, sessionStorage])"))
    sign_in(page, key)
    expect_nothing_kept(tab)


def test_undo_brings_back_neither_the_last_key_nor_the_last_search(service, visit):
    page = visit(new_key(service))
    expect(page.locator("#field-prompt")).to_be_visible()
    page.locator("#search").press_sequentially("a secret")
    button(page, "Key").click()
    button(page, "Sign out").click()
    expect(page.locator("#fleet-button")).to_have_text("Needs a key")
    button(page, "Close").click()
    for is_open in (False, True):
        if is_open:
            button(page, "Key").click()
        for keys in 3 * ["Control+z"] + 3 * ["Control+y"]:
            page.locator("#key" if is_open else "#search").press(keys)
            assert page.locator("#key").input_value() + page.locator("#search").input_value() == ""


@pytest.mark.parametrize("before", ["a revocation", "an outage", "another key"])
def test_signing_out_leaves_nobodys_work_in_the_browser(service, visit, before):
    key = new_key(service)
    page = visit(key)
    fill(page, prompt="a secret")
    choose(page, "images", "secret.png", saved(SCENE))
    expect(page.locator(".references li")).to_have_count(1)
    assert "secret.png" in page.evaluate(ALL_THAT_IS_STORED)
    tab = page.context.new_page()  # It has not yet learnt whose the key is.
    page.close()
    if before == "a revocation":
        service.http.delete(f"/v1/keys/{key.split('_')[1]}").raise_for_status()
    if before == "an outage":
        tab.route("**/v1/**", lambda route: route.abort())
    tab.goto(service.url)
    if before == "another key":
        sign_in(tab, new_key(service))
        expect(tab.locator("#field-prompt")).to_have_value("")
    if before != "a revocation":
        button(tab, "Key").click()
    button(tab, "Sign out").click()
    expect(button(tab, "Sign out")).to_be_hidden()
    assert "secret" not in tab.evaluate(ALL_THAT_IS_STORED)


def test_a_key_sees_its_limits_and_its_use_against_its_cap(service, visit):
    key = new_key(service, monthly_gpu_seconds=500, max_running=3)
    used = service.finish(service.submit(http=service.client(key)))["gpu_seconds"]
    page = visit(key)
    button(page, "Usage").click()
    expect(page.locator("#limits tr", has_text="Running jobs").locator("td").last).to_have_text("3")
    shown = page.locator("#limits tr", has_text="GPU-seconds a month").locator("td").last.inner_text()
    assert float(shown.removesuffix(" used of 500")) == pytest.approx(used, abs=0.051)


def test_saving_a_key_changes_only_what_was_changed_and_lifts_what_was_emptied(service, visit):
    path = "/v1/keys/" + new_key(service, label="edited", max_running=3, max_waiting=5).split("_")[1]
    page = visit()
    button(page, "Customers").click()
    button(page, "Change edited").click()
    service.http.patch(path, json={"max_waiting": 9}).raise_for_status()
    page.get_by_label("Running jobs").fill("")
    page.get_by_label("Jobs a minute").fill("7")
    button(page, "Save the key").click()
    expect(button(page, "Create a key")).to_be_visible()
    key = service.http.get(path).json()
    assert (key["max_waiting"], key["max_running"], key["per_minute"]) == (9, None, 7)


def test_on_a_slow_link_a_double_click_makes_one_key_and_rotating_ones_own_keeps_one_in(service, visit):
    key = service.http.post("/v1/keys", json={"label": "myself", "operator": True}).json()["key"]
    page = visit(key)
    page.on("dialog", lambda dialog: dialog.accept())
    held = []
    page.route(re.compile("/v1/keys(/.*/rotate)?$"), lambda route: held.append((route, route.fetch())))

    def answer():
        route, response = held.pop()
        route.fulfill(response=response)

    button(page, "Customers").click()
    page.get_by_label("Label").fill("twice")
    button(page, "Create a key").dblclick()
    page.wait_for_event("requestfinished", lambda request: held and "fleet" in request.url)
    assert len(held) == 1
    answer()
    expect(button(page, "Rotate twice")).to_have_count(1)

    with page.expect_response(lambda response: response.status == 401):
        button(page, "Rotate myself").click()
    page.wait_for_event("response", lambda response: held and response.status == 401)
    answer()
    expect(page.locator("#new-secret")).to_contain_text("The key of myself")
    button(page, "Copy the key").click()
    expect(button(page, "Copied")).to_be_visible()
    copied = page.evaluate("navigator.clipboard.readText()")
    assert service.client(copied).get("/v1/me").json()["label"] == "myself"
    assert page.evaluate("localStorage['inkmill.key']") == copied


def test_a_revoked_key_is_told_so_until_a_good_one_signs_in(service, visit):
    key = new_key(service)
    page = visit(key)
    fill(page, prompt="a")
    service.http.delete(f"/v1/keys/{key.split('_')[1]}").raise_for_status()
    expect(page.locator("#key-refusal")).to_have_text(re.compile("^This API key has been revoked"))
    sign_in(page, service.key)
    expect(page.locator("#field-prompt")).to_be_visible()
    button(page, "Key").click()
    expect(page.locator("#key-refusal")).to_be_hidden()


def test_an_open_servers_jobs_stay_when_its_first_key_is_made_and_an_outage_is_shown(cluster, visit):
    api = cluster.start_api(api_key=None)
    page = visit(None, cluster)
    fill(page, prompt="before keys")
    job_id = generate(page)
    button(page, "Customers").click()
    page.get_by_label("Label").fill("boss")
    button(page, "Create a key").click()
    expect(page.locator("#account-refusal")).to_contain_text("make it an operator's")
    page.get_by_label("Operator").check()
    button(page, "Create a key").click()
    expect(page.locator("#new-secret")).to_contain_text("The key of boss is ink_")
    page.reload()
    expect(page.locator(f"#jobs a[href='#{job_id}']")).to_be_visible()

    api.kill()
    expect(page.locator("#outage")).to_contain_text("did not answer")
    cluster.start_api(api_key=None)
    expect(page.locator("#outage")).to_be_hidden()


def test_an_operator_makes_changes_rotates_and_revokes_a_key_and_sees_its_usage_and_jobs(service, visit):
    page = visit()
    page.on("dialog", lambda dialog: dialog.accept())
    button(page, "Customers").click()
    page.get_by_label("Label").fill("<b>shop</b>")
    button(page, "Create a key").click()
    expect(page.locator("#new-secret")).to_be_visible()
    customer = service.client(re.search(r"ink_\w+", page.locator("#new-secret").inner_text())[0])
    job = service.finish(service.submit(http=customer, n=3))

    button(page, "Change <b>shop</b>").click()
    page.get_by_label("Running jobs").fill("2")
    page.get_by_label("Highest priority").select_option("high")
    button(page, "Save the key").click()
    used = page.locator("#usage tr", has_text="<b>shop</b>").locator("td")
    expect(used).to_have_text(
        ["<b>shop</b>", "sandbox", "1", "3", re.compile("."), "0 s", re.compile(r"^\d")]
    )
    limits = customer.get("/v1/me").json()
    assert (limits["max_running"], limits["max_priority"]) == (2, "high")

    first_notice = page.locator("#new-secret").inner_text()
    button(page, "Rotate <b>shop</b>").click()
    expect(page.locator("#new-secret")).not_to_have_text(first_notice)
    assert customer.get("/v1/me").status_code == 401
    customer = service.client(re.search(r"ink_\w+", page.locator("#new-secret").inner_text())[0])
    assert customer.get("/v1/me").json() == limits
    button(page, "Revoke <b>shop</b>").click()
    expect(page.locator("#keys tr", has_text="<b>shop</b>")).to_contain_text("Revoked")
    assert customer.get("/v1/me").status_code == 401

    page.keyboard.press("Escape")
    tile = page.locator(f"#jobs a[href='#{job['id']}']")
    expect(tile).to_have_count(0)
    page.get_by_label("Every key's jobs").check()
    expect(tile.locator("small")).to_have_text("<b>shop</b>")


def test_a_long_list_of_keys_fits_its_dialog_and_what_appears_is_scrolled_to(service, visit):
    label = "a customer whose label goes on for much longer than most do"
    new_key(service, label=label)
    for _ in range(20):
        new_key(service)
    page = visit()
    page.on("dialog", lambda dialog: dialog.accept())
    button(page, "Customers").click()
    expect(button(page, f"Revoke {label}")).to_be_attached()
    assert page.locator("#keys").evaluate("(keys) => keys.scrollWidth <= keys.clientWidth")

    button(page, f"Rotate {label}").click()
    expect(page.locator("#new-secret")).to_be_in_viewport()
    button(page, f"Change {label}").click()
    expect(button(page, "Save the key")).to_be_in_viewport()
    page.get_by_label("Running jobs").fill("1.5")
    button(page, "Save the key").click()
    expect(page.locator("#account-refusal")).to_be_in_viewport()
    expect(page.locator("#account-refusal")).to_contain_text("Running jobs is 1.5")
