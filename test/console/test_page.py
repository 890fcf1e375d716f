"""Teaching, naming and correcting in headless Chromium, against the real nodes and a simulated camera."""

import pytest

from insitu_ros.simulation.scenes import Demonstration
from insitu_ros.store.persistence.archive import export_objects
from insitu_ros.store.persistence.database import Database

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.integration

HTML_NAME = "<img src=x onerror=\"document.title='run'\"> & <b>café</b>"
FRAME_WIDTH = 640
FRAME_HEIGHT = 480
DRAG_MARGIN_PIXELS = 6


@pytest.fixture
def page(blank_page, console_url, camera, client):
    """The console with a live image. The test fails if the page loads anything from another origin."""
    requested_urls = []
    blank_page.on("request", lambda request: requested_urls.append(request.url))
    blank_page.goto(console_url)
    expect(blank_page.locator("#rate")).to_contain_text("a second")
    yield blank_page
    assert all(url.startswith((console_url, "data:", "blob:")) for url in requested_urls)


@pytest.fixture
def true_boxes(camera_shots):
    """Each object's xywh box in frame pixels, at the center of the camera's oscillation."""
    return {instance.name: instance.box for instance in camera_shots[0].ground_truth}


def convert_to_viewport(page, x, y):
    viewer = page.locator("#viewer").bounding_box()
    return viewer["x"] + x / FRAME_WIDTH * viewer["width"], viewer["y"] + y / FRAME_HEIGHT * viewer["height"]


def compute_viewport_center(page, box):
    x, y, width, height = box
    return convert_to_viewport(page, x + width / 2, y + height / 2)


def drag_around_box(page, box):
    x, y, width, height = box
    page.mouse.move(*convert_to_viewport(page, x - DRAG_MARGIN_PIXELS, y - DRAG_MARGIN_PIXELS))
    page.mouse.down()
    page.mouse.move(
        *convert_to_viewport(page, x + width + DRAG_MARGIN_PIXELS, y + height + DRAG_MARGIN_PIXELS), steps=3
    )
    page.mouse.up()


def locate_track(page, name):
    return page.locator(".track", has_text=name)


def locate_card(page, name):
    return page.locator(".card", has_text=name)


def list_taught_names(client):
    return [entry.name for entry in client.objects().entries if entry.kind == "taught"]


def submit_text(page, text):
    page.keyboard.type(text)
    page.keyboard.press("Enter")


def test_teach_by_dragging_a_box_then_export_and_forget(page, client, true_boxes):
    drag_around_box(page, true_boxes["red mug"])
    submit_text(page, HTML_NAME)
    expect(page.locator("#progress")).to_contain_text(f"Watching “{HTML_NAME}”")
    expect(page.locator("#result-message")).to_contain_text(f'Learned "{HTML_NAME}"')
    expect(page.locator("#views img").first).to_be_visible()
    expect(locate_track(page, HTML_NAME)).to_have_count(1)
    bounds = locate_track(page, HTML_NAME).bounding_box()
    center = (bounds["x"] + bounds["width"] / 2, bounds["y"] + bounds["height"] / 2)
    assert center == pytest.approx(compute_viewport_center(page, true_boxes["red mug"]), abs=40)

    locate_card(page, HTML_NAME).click()
    expect(page.locator("#details-thumbnail")).not_to_have_js_property("naturalWidth", 0)
    with page.expect_download() as download:
        page.get_by_role("button", name="Export", exact=True).click()

    locate_card(page, HTML_NAME).click()
    page.get_by_role("button", name="Forget", exact=True).click()
    page.get_by_role("button", name="Keep it").click()
    assert list_taught_names(client) == [HTML_NAME]
    page.get_by_role("button", name="Forget", exact=True).click()
    expect(page.locator("#confirm-title")).to_have_text(f"Forget “{HTML_NAME}”?")
    page.get_by_role("button", name="Forget it").click()
    expect(locate_card(page, HTML_NAME)).to_have_count(0)
    expect(locate_track(page, HTML_NAME)).to_have_count(0)
    assert list_taught_names(client) == []

    # The name was never parsed as HTML.
    assert page.title() == "insitu"
    assert page.locator("img[src=x]").count() == 0
    assert client.import_(download.value.path().read_bytes()) == [HTML_NAME]


def test_naming_an_imported_object_of_kind_discovered_makes_it_taught(page, client, mug_keyframes, tmp_path):
    """Covers the card and its dialog only. Discovery itself does not run here."""
    with Database(tmp_path / "other.db") as database:
        database.add_keyframes(None, mug_keyframes, kind="discovered")
        export_objects(database, tmp_path / "discovered.insitu", None)
    [generated_name] = client.import_((tmp_path / "discovered.insitu").read_bytes())
    expect(locate_card(page, generated_name)).to_have_class("card discovered")
    locate_card(page, generated_name).click()
    submit_text(page, "my mug")
    expect(locate_card(page, "my mug")).to_have_class("card taught")
    expect(locate_track(page, "my mug")).to_have_count(1)
    assert list_taught_names(client) == ["my mug"]


def test_correction_removes_a_false_positive(page, client, true_boxes):
    # Teaching the duck as a view of the mug causes the false positive.
    for demonstrated_name in ("red mug", "rubber duck"):
        client.learn("mug", clip=[shot.image for shot in Demonstration(demonstrated_name).film(3, fps=2)])
    expect(locate_track(page, "mug")).to_have_count(2)
    page.mouse.click(*compute_viewport_center(page, true_boxes["rubber duck"]))
    page.get_by_role("button", name="That is not “mug”").click()
    expect(page.locator("#result-message")).to_have_text("Noted: that is not “mug”.")
    expect(locate_track(page, "mug")).to_have_count(1)
    [detection] = client.locate("mug", timeout=30).detections
    assert detection.box == pytest.approx(true_boxes["red mug"], abs=30)


def test_teach_a_track_by_keyboard(page, client):
    page.locator(".track").first.focus()
    page.keyboard.press("Enter")
    expect(page.locator(".track[aria-pressed=true]")).to_have_count(1)
    submit_text(page, "selected object")
    expect(locate_track(page, "selected object")).to_have_count(1)
    assert list_taught_names(client) == ["selected object"]


def test_box_is_edited_by_keyboard_and_cancel_stores_nothing(page, client):
    page.get_by_role("button", name="Add a box").press("Enter")
    for key in ("ArrowLeft", "Shift+ArrowDown", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#selection-box")).to_have_attribute("style", "left: 34%; top: 32%; width: 28%; height: 38%;")
    submit_text(page, "canceled object")
    expect(page.locator("#progress")).to_contain_text("Watching")
    page.keyboard.press("Escape")
    expect(page.locator("#countdown")).to_be_hidden()
    page.wait_for_timeout(6000)  # twice the length of the demonstration
    assert list_taught_names(client) == []


def test_error_is_displayed_without_horizontal_scrolling_on_a_phone(page):
    page.set_viewport_size({"width": 360, "height": 700})
    page.get_by_label("Name", exact=True).fill("x" * 300)
    page.get_by_role("button", name="Teach").click()
    expect(page.locator("#result")).to_have_class("error")
    expect(page.locator("#result-message")).to_contain_text("200")  # the limit on a name's length
    assert page.evaluate("document.documentElement.scrollWidth") == 360
