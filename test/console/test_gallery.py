"""The page in headless Chromium, against nodes that receive no frames."""

import numpy as np
import pytest

from insitu_ros.imaging.images import encode_jpeg
from insitu_ros.store.persistence.database import Database
from insitu_ros.store.persistence.keyframe import Keyframe

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.integration


def delete_all_objects(database):
    for entry in database.list_entries():
        database.delete_object(entry.name)


@pytest.fixture
def thousand_objects(environment):
    """The memory contains "part 0" to "part 999" for the duration of the test."""
    with Database(environment.memory_path) as database:
        with database.transaction(write=True):
            delete_all_objects(database)
            for index in range(1000):
                image = np.full((56, 56, 3), index % 256, np.uint8)
                keyframe = Keyframe.from_mask(encode_jpeg(image), np.ones((56, 56), bool))
                database.add_keyframes(f"part {index}", [keyframe])
        yield
        with database.transaction(write=True):
            delete_all_objects(database)


def test_thousand_objects_are_paginated_and_searchable(blank_page, console_url, thousand_objects):
    page = blank_page
    requested_urls = []
    page.on("request", lambda request: requested_urls.append(request.url))
    page.goto(console_url)
    expect(page.locator("#page-range")).to_have_text("1 to 24 of 1000")
    expect(page.locator(".card img").first).not_to_have_js_property("naturalWidth", 0)
    expect(page.locator(".card")).to_have_count(24)
    assert len([url for url in requested_urls if "thumbnail" in url]) <= 24

    page.get_by_role("button", name="Next").click()
    expect(page.locator(".card b").first).to_have_text("part 24")
    page.get_by_label("Search objects").fill("PART 99")
    expect(page.locator(".card b")).to_have_text(["part 99", *(f"part {index}" for index in range(990, 1000))])

    page.locator(".card").last.click()
    page.get_by_label("New name").fill("part 0")
    page.get_by_role("button", name="Rename").click()
    expect(page.locator("#details-error")).to_contain_text('already an object named "part 0"')


def test_without_a_camera_the_page_names_the_image_topic(blank_page, console_url):
    page = blank_page
    page.goto(console_url)
    expect(page.locator("#warnings")).to_contain_text("/camera/image_raw")
    expect(page.locator("#rate")).to_have_text("No image")
    page.get_by_label("Name", exact=True).fill("mug")
    page.get_by_role("button", name="Teach").click()
    expect(page.locator("#result-message")).to_contain_text("no camera image")


def test_without_nodes_the_page_says_how_to_start_them(blank_page, offline_console_url):
    blank_page.goto(offline_console_url)
    expect(blank_page.locator("#warnings")).to_contain_text("The nodes do not respond. Start them with “insitu serve”")
