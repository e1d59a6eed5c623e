"""The console in Chromium."""

import json
import os
import re
import shutil
import subprocess

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from semlink.auth import read_token
from semlink.settings import read_settings
from tests.helpers.inputs import CAT

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
MARKUP_TEXT = """<img src=x onerror="window.xss=1"> It's $(false) `here`;\nthe committee will vote on the report."""
PHONE_WIDTH = 360

pytestmark = pytest.mark.requires_program("chromium", "chromium-browser", "google-chrome")
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, chromium_sandbox=os.geteuid() != 0)


@pytest.fixture
def page(browser, deployment):
    """The console. The test fails if the page throws an error or sends a request to another origin."""
    with browser.new_context(viewport={"width": 1280, "height": 800}) as context:
        console_page = context.new_page()
        page_errors = []
        request_urls = []
        console_page.on("pageerror", lambda error: page_errors.append(error))
        console_page.on("request", lambda request: request_urls.append(request.url.removeprefix("blob:")))
        console_page.goto(deployment.url)
        expect(console_page.locator("#semantic img")).to_be_visible()
        yield console_page
        assert page_errors == []
        assert [url for url in request_urls if not url.startswith(deployment.url)] == []


def wait_until_idle(page):
    for panel_id in ("semantic", "digital"):
        expect(page.locator(f"#{panel_id}")).to_have_attribute("aria-busy", "false")


def read_psnr(page, panel_id):
    wait_until_idle(page)
    return float(re.search(r"PSNR ([\d.]+)", page.inner_text(f"#{panel_id}"))[1])


def send_text(page, text, snr_db):
    page.select_option("#task", "text")
    page.fill("#text", text)
    page.fill("#snr", str(snr_db))
    wait_until_idle(page)


def drop_file(page, path):
    data_transfer = page.evaluate_handle(
        """([bytes, name]) => { const data = new DataTransfer();
                                data.items.add(new File([new Uint8Array(bytes)], name)); return data; }""",
        [list(path.read_bytes()), path.name],
    )
    page.dispatch_event("#drop", "drop", {"dataTransfer": data_transfer})


def activate_by_keyboard(page, label):
    for _ in range(30):
        page.keyboard.press("Tab")
        if page.evaluate("document.activeElement.textContent") == label:
            page.keyboard.press("Enter")
            return
    pytest.fail(f"the Tab key does not reach {label!r}")


def test_link_view_shows_constellations_symbol_counts_and_timing(page):
    assert page.locator("#sent-symbols circle").count() == 600
    assert page.locator("#received-symbols circle").count() == 600
    assert page.locator("#symbol-counts tr", has_text="total").inner_text().split() == ["total", "32,768"]
    assert {"encode", "channel", "decode"} < set(page.inner_text("#timing").split())


def test_only_the_fixed_mcs_fails_at_low_snr(page):
    page.select_option("#coding", label="Fixed: 16-QAM, rate 1/2")
    high_snr_psnr = read_psnr(page, "semantic")
    assert read_psnr(page, "digital") > 30
    page.fill("#snr", "3")
    expect(page.locator("#digital")).to_contain_text(re.compile("Lost: .*CRC"))
    assert 25 < read_psnr(page, "semantic") < high_snr_psnr
    page.select_option("#coding", index=0)
    assert read_psnr(page, "digital") > 25


def test_markup_is_displayed_as_text(page):
    send_text(page, MARKUP_TEXT, snr_db=20)
    assert page.text_content("#sent .text") == MARKUP_TEXT
    assert page.text_content("#semantic .text") == MARKUP_TEXT
    assert page.locator("#output img, #semantic mark").count() == 0
    assert page.evaluate("window.xss") is None


def test_text_diff_shows_the_result_of_the_curl_command(page):
    send_text(page, MARKUP_TEXT, snr_db=0)
    response = json.loads(subprocess.check_output(page.text_content("#curl"), shell=True))
    assert page.locator("#semantic mark").count() > 0
    page.evaluate("document.querySelectorAll('del').forEach(node => node.remove())")
    assert page.text_content("#semantic .text").split() == response["result"]["text"].split()


def test_dropped_image_is_downscaled_and_kept_across_tasks(page, tmp_path):
    Image.open(CAT).resize((1200, 800)).save(tmp_path / "mine.jpg")
    page.select_option("#task", "vqa")
    drop_file(page, tmp_path / "mine.jpg")
    expect(page.locator("#curl")).to_contain_text("downscaled.png")
    expect(page.locator("#semantic .prediction")).to_have_text("cat")
    page.select_option("#task", "retrieval")
    expect(page.locator("#semantic .matches img")).to_have_count(5)
    expect(page.locator("#semantic figcaption").first).to_contain_text("cat.jpg")
    page.select_option("#task", "scene")
    expect(page.locator("#semantic canvas")).to_have_attribute("width", "512")


def test_invalid_image_shows_the_error(page):
    page.set_input_files("#file", {"name": "notes.png", "mimeType": "image/png", "buffer": b"plain text"})
    expect(page.locator("#link-error")).to_contain_text("is not an image")


def test_push_and_rollback_work_by_keyboard_at_phone_width(page):
    page.set_viewport_size({"width": PHONE_WIDTH, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE_WIDTH
    activate_by_keyboard(page, "Base station")
    expect(page.locator("#components")).to_contain_text(re.compile(r"classes-60@1.*\d+ kB"))
    page.select_option("#component", "classes-60@1")
    activate_by_keyboard(page, "Push")
    expect(page.locator("#station-error")).to_contain_text("token")
    page.keyboard.type(read_token(read_settings()) + "\n")
    activate_by_keyboard(page, "Push")
    expect(page.locator("#result-after .prediction")).to_have_text("orange")
    expect(page.locator("#result-before .prediction")).not_to_have_text("orange")
    expect(page.locator("#receivers")).to_contain_text("classes-60")
    expect(page.locator("#push")).to_be_enabled()
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE_WIDTH
    assert page.evaluate("progress.value") == 1
    activate_by_keyboard(page, "Roll back")
    expect(page.locator("#receivers")).to_contain_text("the base model")
