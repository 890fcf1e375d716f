"""An open page recovers, without a reload, from failed requests and from a restart of the nodes."""

import pytest

from insitu_ros.store.persistence.database import Database

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.integration

LIST_URL_PATTERN = "**/api/objects?*"
THUMBNAIL_URL_PATTERN = "**/api/thumbnail?*"
DOWNTIME_MS = 2000


@pytest.fixture(autouse=True)
def taught_mug(environment, client, mug_keyframes):
    with Database(environment.memory_path) as database:
        database.add_keyframes("red mug", mug_keyframes)


def expect_card_with_thumbnail(page, name):
    card = page.locator(".card", has_text=name)
    expect(card).to_have_count(1)
    expect(card.locator("img")).not_to_have_js_property("naturalWidth", 0)


def test_gallery_recovers_from_a_failed_list_and_a_failed_thumbnail(blank_page, console_url):
    page = blank_page
    page.route(LIST_URL_PATTERN, lambda route: route.fulfill(status=503, body="Store unavailable"))
    page.route(THUMBNAIL_URL_PATTERN, lambda route: route.fulfill(status=503), times=1)
    page.goto(console_url)
    expect(page.locator("#gallery-message")).to_have_text("Store unavailable")
    page.unroute(LIST_URL_PATTERN)
    expect_card_with_thumbnail(page, "red mug")
    expect(page.locator("#gallery-message")).to_be_hidden()


def test_gallery_recovers_from_a_request_that_is_never_answered(blank_page, console_url):
    page = blank_page
    held_routes = []

    def hold_first_request(route):
        if held_routes:
            route.continue_()
        else:
            held_routes.append(route)

    page.clock.install(time=0)
    page.route(LIST_URL_PATTERN, hold_first_request)
    with page.expect_request(LIST_URL_PATTERN):
        page.goto(console_url)
    page.clock.pause_at(3600)  # seconds: jumps past the request's timeout
    expect(page.locator("#gallery-message")).to_contain_text("Timed out")
    page.clock.resume()
    expect_card_with_thumbnail(page, "red mug")


def test_page_recovers_from_a_restart_of_the_nodes(blank_page, console_url, environment, client, camera):
    page = blank_page
    page.goto(console_url)
    expect_card_with_thumbnail(page, "red mug")
    expect(page.locator(".track", has_text="red mug")).to_have_count(1)

    environment.stop_nodes()
    try:
        with page.expect_request(LIST_URL_PATTERN):  # a call that the stopped nodes cannot answer
            page.get_by_label("Search objects").fill("mug")
        page.wait_for_timeout(DOWNTIME_MS)
    finally:
        environment.start_nodes()
    client.detections()  # waits for a result from the new process

    # The memory has the same revision as before the restart.
    expect_card_with_thumbnail(page, "red mug")
    expect(page.locator(".track", has_text="red mug")).to_have_count(1)

    # Only a page that still polls the gallery and still receives frames can show another client's change.
    client.rename("red mug", "blue mug")
    expect_card_with_thumbnail(page, "blue mug")
    expect(page.locator(".track", has_text="blue mug")).to_have_count(1)
    expect(page.locator("#warnings")).to_be_hidden()
