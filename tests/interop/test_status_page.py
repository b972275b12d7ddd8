"""The status page in Chromium. STATUS_SCREENSHOTS=DIR also saves pictures of it under a minute of mixed traffic."""

import os
import random
import re
import shutil
import time
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright
from rig.proxy import s3_upstream
from rig.s3 import path_of
from rig.steps import KiB, MiB, seed, span, together
from rig.wire import Fault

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
        expect(page.locator("#state")).to_have_text("live")
        return page

    yield visit
    for page in pages:
        page.close()
    assert faults == []


def test_it_follows_traffic_faults_and_a_stop(direct, start, wire, bucket, path, disk, visit):
    proxy = start(disk | {"freshness.max_age": "forever"})
    page = visit(proxy)
    expect(page.locator("#hit-ratio")).to_have_text("–")
    expect(page.locator("#upstreams .badge")).to_have_text("idle")

    data = seed(direct, path, 2 * MiB)
    assert [proxy.client.get(path).body for _ in range(4)] == [data] * 4
    expect(page.locator("#hit-ratio")).to_have_text("75%")
    expect(page.locator("#cached")).to_have_text("6 MiB")
    expect(page.locator("#tiers")).to_contain_text(re.compile("of 32 MiB.*of 1 GiB"))
    expect(page.locator("#upstreams .badge")).to_have_text("healthy")
    for chart in ("#hits .line", "#throughput .band.memory", "#latency .line.slow"):
        expect(page.locator(chart).first).to_have_attribute("d", re.compile(r"^M[\d.,Lh]+Z?$"))

    wire.fault = lambda _: Fault(status=500)
    assert proxy.client.get(f"/{bucket}/other").status >= 500
    expect(page.locator("#upstreams .badge")).to_have_text(re.compile("degraded|failing"))
    proxy.process.stop()
    expect(page.locator("#state")).to_have_text("unreachable")


def test_keys_are_text_and_fit_a_phone(direct, start, bucket, visit):
    proxy, folder = start(), f"<img src=x onerror=alert(1)>&amp;{'w' * 200}"
    path = path_of(bucket, f"{folder}/data")
    assert seed(direct, path, MiB) == proxy.client.get(path).body
    page = visit(proxy, viewport={"width": 390, "height": 800})
    expect(page.locator("#prefixes bdi")).to_contain_text(f"{bucket}/{folder}")
    assert page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert "default-src 'none'" in proxy.admin.get("/").headers["content-security-policy"]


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
