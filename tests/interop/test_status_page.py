"""The status page in Chromium. STATUS_SCREENSHOTS=DIR also saves pictures of it under a minute of mixed traffic."""

import os
import random
import re
import shutil
import time
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright
from rig.proxy import run, s3_upstream
from rig.s3 import path_of
from rig.steps import KiB, MiB, seed, span, together

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert chromium, "install Chromium"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def visit(browser):
    """Opens a proxy's page. Afterwards, no script may have failed and nothing may have come from elsewhere."""
    faults, pages = [], []

    def visit(proxy, **options):
        page = browser.new_page(**{"viewport": {"width": 1280, "height": 900}} | options)
        page.on("pageerror", faults.append)
        page.on("console", lambda message: "Failed to load" in message.text or faults.append(message.text))
        page.on("request", lambda request: request.url.startswith(proxy.admin.url) or faults.append(request.url))
        pages.append(page)
        page.goto(proxy.admin.url)
        expect(page.locator("#state")).not_to_have_text("Connecting")
        return page

    yield visit
    for page in pages:
        page.close()
    assert faults == []


PHONE = {"viewport": {"width": 320, "height": 640}, "has_touch": True}


def is_on_the_first_screen(page, selector):
    box = page.locator(selector).bounding_box()
    return box["y"] + box["height"] <= page.viewport_size["height"]


@pytest.mark.parametrize("device", [{}, PHONE], ids=["desktop", "phone"])
def test_the_first_screen_says_what_it_fronts_and_whether_that_works(direct, start, wire, path, visit, device):
    proxy, data = start(), seed(direct, path, 2 * MiB)
    page = visit(proxy, **device)
    expect(page.locator("#state")).to_have_text("Ready")
    expect(page.locator("#stores")).to_have_text(f"s3:// at 127.0.0.1:{wire.port}")
    expect(page.locator("#paste")).to_have_text(f"export AWS_ENDPOINT_URL={proxy.client.url}")
    assert [proxy.client.get(path).body for _ in range(4)] == [data] * 4
    expect(page.locator("#state")).to_have_text("Working")
    expect(page.locator("#hit-ratio")).to_have_text("75%")
    expect(page.locator("#saved-bytes")).to_have_text("6 MiB")
    expect(page.locator("#reads")).to_contain_text("revalidated3from the cache, after the store confirmed it")
    expect(page.locator("#proposals pre")).to_contain_text('max_age = "5m"')
    assert all(is_on_the_first_screen(page, each) for each in ("#notice", "#paste", "#saved-bytes", "#hit-ratio"))

    wire.close()
    assert proxy.client.get(path).status == 503
    expect(page.locator("#state")).to_have_text("The store is failing")
    expect(page.locator("#cause")).to_contain_text(re.compile(r"cannot be reached.* s ago"))
    expect(page.locator("#failed")).to_have_text("1 requests failed")
    wire.open()
    assert proxy.client.get(path).status == 200
    expect(page.locator("#state")).to_have_text("Working again")

    proxy.process.stop()
    expect(page.locator("#state")).to_have_text("The proxy does not answer")
    expect(page.locator("#cause")).to_contain_text("The figures below are from")
    expect(page.locator("#upstreams .badge")).to_have_text("unknown")


def test_refused_credentials_are_named(direct, start, wire, path, visit):
    proxy = start(s3_upstream(wire.port, access_key_id="nobody"))
    assert [proxy.client.get(path).status for _ in range(3)] == [403] * 3
    page = visit(proxy)
    expect(page.locator("#cause")).to_contain_text("InvalidAccessKeyId")
    expect(page.locator("#failed")).to_have_text("3 requests failed")
    expect(page.locator("#reads")).to_contain_text("miss0")


def test_the_figures_count_what_clients_got(direct, start, bucket, path, visit):
    proxy = start()
    seed(direct, path, 16 * MiB)
    assert {proxy.client.get(path, span(at, 256 * KiB)).status for at in range(0, 16 * MiB, 256 * KiB)} == {206}
    page = visit(proxy)
    expect(page.locator("#hit-ratio")).to_have_text("0%")
    expect(page.locator("#prefetched")).to_contain_text("prefetched")

    months = [f"{bucket}/warehouse/analytics.db/page_events/year=2025/month={month:02}/" for month in range(1, 11)]
    for month in months:
        part = "/" + month.replace("=", "%3D") + "part"
        assert seed(direct, part, 6) == proxy.client.get(part).body
    expect(page.locator("#prefixes .row")).to_have_text([f"{bucket}/16 MiB", *(f"{month}6 B" for month in months)])
    page.locator("#prefixes bdi").nth(1).select_text()
    page.wait_for_timeout(2500)
    assert page.evaluate("String(getSelection())") == months[0]


def test_hostile_names_are_text_and_fit_a_phone(direct, start, bucket, visit):
    proxy, folder = start(), f"<img src=x onerror=alert(1)>&amp;\n\u202e{'w' * 200}"
    path = path_of(bucket, f"{folder}/data")
    assert seed(direct, path, MiB) == proxy.client.get(path).body
    page = visit(proxy, **PHONE)
    shown = folder.replace("\n", "\\u{a}").replace("\u202e", "\\u{202e}")
    expect(page.locator("#prefixes bdi")).to_have_text(f"{bucket}/{shown}/")
    expect(page.locator("#waits bdi")).to_have_text(f"{bucket}/{shown}/")
    assert page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 320
    assert "default-src 'none'" in proxy.admin.get("/").headers["content-security-policy"]


def test_a_chart_answers_a_tap_and_the_keyboard(direct, start, path, visit):
    proxy = start()
    assert seed(direct, path, MiB) == proxy.client.get(path).body
    page = visit(proxy, **PHONE)
    expect(page.locator("#latency .dot").first).to_be_visible()
    page.wait_for_timeout(4500)
    when, chart = page.locator("#latency time"), page.locator("#latency svg")
    expect(when).to_have_text("now")
    chart.tap(position={"x": 60, "y": 50})
    expect(when).to_have_text(re.compile(r"\d\d:\d\d:\d\d"))
    expect(page.locator("#latency ul")).to_contain_text(re.compile(r"median [\d.]+ ms"))
    tapped = when.text_content()
    chart.press("ArrowRight")
    expect(when).not_to_have_text(tapped)


def test_a_changed_token_is_asked_for_once(start, visit):
    proxy = start({"auth.admin_token": "sésame"})
    assert run("stats", "--admin", proxy.admin.url, env={"NEARSIDE_AUTH__ADMIN_TOKEN": "sésame"})[0] == 0
    page = visit(proxy, http_credentials={"username": "anyone", "password": "sésame"})
    proxy.restart({"auth.admin_token": "another"})
    expect(page.locator("#state")).to_have_text("Token refused")
    asked = []
    page.on("request", asked.append)
    page.wait_for_timeout(4500)
    assert asked == []


def test_a_browser_gives_the_token_as_a_password_and_picks_the_theme(start, visit):
    proxy, login = start({"auth.admin_token": "open-sesame"}), {"username": "anyone", "password": "open-sesame"}
    assert proxy.admin.get("/").status == 401

    def brightness(scheme):
        page = visit(proxy, http_credentials=login, color_scheme=scheme)
        return int(re.findall(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0])

    assert brightness("dark") < 64 and brightness("light") > 192


@pytest.mark.skipif("STATUS_SCREENSHOTS" not in os.environ, reason="only makes pictures")
def test_screenshots(direct, start, wire, disk, visit):
    folders = ["lake/events/2025", "lake/orders", "training/imagenet", "training/checkpoints", "lake/customers"]
    paths = [f"/{folder}/{number}" for folder in folders for number in range(8)]
    for bucket in ("lake", "training"):
        direct.put(f"/{bucket}")
    for path in paths:
        seed(direct, path, 8 * MiB)
    proxy, wire.latency = start(disk | {"cache.memory": "128MiB"} | s3_upstream(wire.port, "minio")), 0.03
    end = time.monotonic() + 58

    def read(reader):
        dice = random.Random(reader)
        while time.monotonic() < end:
            path = paths[min(int(dice.expovariate(0.1)), len(paths) - 1)]
            if dice.random() < 0.03:
                assert proxy.client.head(path).status == 200
            assert proxy.client.get(path, span(dice.randrange(16) * 512 * KiB, 512 * KiB)).status == 206
            time.sleep(0.04)

    together(read, range(4))
    for scheme in ("light", "dark"):
        page = visit(proxy, color_scheme=scheme)
        page.screenshot(path=Path(os.environ["STATUS_SCREENSHOTS"]) / f"status-{scheme}.png", full_page=True)
