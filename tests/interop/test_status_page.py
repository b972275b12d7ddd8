"""The status page in Chromium. STATUS_SCREENSHOTS=DIR also saves pictures of it under a minute of mixed traffic."""

import os
import random
import re
import shutil
import signal
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect, sync_playwright
from rig.mock import Mock
from rig.process import Process, free_port
from rig.proxy import BINARY, run, s3_upstream
from rig.s3 import Client, path_of
from rig.steps import KiB, MiB, seed, span, together
from rig.wire import Fault, Wire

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
CLOCK = re.compile(r"\d\d:\d\d:\d\d")
AGE = r"(just now|\d+ s ago)"


def is_on_the_first_screen(page, selector):
    box = page.locator(selector).bounding_box()
    return box["y"] + box["height"] <= page.viewport_size["height"]


def next_answer(page):
    """Waits until the page shows figures that it has asked for after this call."""
    for _ in range(2):
        with page.expect_request("**/api/explain"):
            pass


def states_seen(page):
    """Starts to record the notice's headings, so that a wrong one cannot slip by between two looks."""
    seen = page.evaluate_handle("""() => {
        const state = document.getElementById("state"), seen = [state.textContent];
        const record = () => seen.push(state.textContent);
        new MutationObserver(record).observe(state, { subtree: true, childList: true, characterData: true });
        return seen;
    }""")
    return lambda: set(seen.json_value())


def edit_answers(page, pattern, edit):
    """Changes the proxy's answers on their way to the page, for states that are slow or hard to bring about."""

    def relay(route):
        body = route.fetch().json()
        edit(body)
        route.fulfill(json=body)

    page.route(pattern, relay)


@pytest.mark.parametrize("device", [{}, PHONE], ids=["desktop", "phone"])
def test_the_first_screen_says_what_it_fronts_and_whether_that_works(direct, start, wire, path, visit, device):
    proxy, data = start(), seed(direct, path, 2 * MiB)
    page = visit(proxy, **device)
    expect(page.locator("#state")).to_have_text("Working")
    expect(page.locator("#stores")).to_have_text(f"s3:// at 127.0.0.1:{wire.port}")
    expect(page.locator("#paste")).to_have_text(f"export AWS_ENDPOINT_URL_S3={proxy.client.url}/")
    expect(page.locator("#keys")).to_contain_text("key")
    expect(page.locator("#traffic")).to_have_text("Clients have sent no requests")
    expect(page.locator("#note")).to_be_hidden()
    assert [proxy.client.get(path).body for _ in range(4)] == [data] * 4
    expect(page.locator("#hit-ratio")).to_have_text("75%")
    expect(page.locator("#saved-bytes")).to_have_text("6 MiB")
    expect(page.locator("#reads")).to_contain_text("revalidated3from the cache, after the store confirmed it")
    expect(page.locator("#proposals pre")).to_contain_text('max_age = "5m"')
    expect(page.locator("#proposals")).to_contain_text("SIGHUP")
    assert all(is_on_the_first_screen(page, each) for each in ("#notice", "#paste", "#saved-bytes", "#hit-ratio"))

    wire.close()
    assert proxy.client.get(path).status == 503
    expect(page.locator("#state")).to_have_text("The store is failing")
    expect(page.locator("#cause")).to_contain_text(re.compile(f"Last error, {AGE}: .*cannot be reached"))
    expect(page.locator("#failed")).to_have_text("1 request failed")
    wire.open()
    assert proxy.client.get(path).status == 200
    expect(page.locator("#state")).to_have_text("Working again")

    proxy.process.stop()
    expect(page.locator("#state")).to_have_text("The proxy does not answer")
    expect(page.locator("#cause")).to_contain_text("The figures below are from")
    expect(page.locator("#upstreams .badge")).to_have_text("unknown")


def test_an_outage_and_a_recovery_show_without_any_traffic(direct, start, wire, path, visit):
    proxy = start()
    assert seed(direct, path, KiB) == proxy.client.get(path).body
    page = visit(proxy)
    expect(page.locator("#state")).to_have_text("Working")
    expect(page.locator("#cause")).to_have_text(re.compile(f"last answered {AGE}"))
    wire.close()
    expect(page.locator("#state")).to_have_text("The store is failing")
    expect(page.locator("#cause")).to_have_text(re.compile(f"last tried {AGE}.*cannot be reached"))
    expect(page.locator("#upstreams .badge")).to_have_text("failing")
    wire.open()
    expect(page.locator("#state")).to_have_text("Working again")
    expect(page.locator("#traffic")).to_have_text("Clients sent 1 request")
    expect(page.locator("#failed")).to_have_text("No request failed")
    expect(page.locator("#saved-requests")).to_have_text("0")


def test_a_store_that_hangs_is_not_called_working(direct, start, wire, path, visit):
    proxy, released = start(), threading.Event()
    assert seed(direct, path, KiB) == proxy.client.get(path).body
    page = visit(proxy)
    expect(page.locator("#state")).to_have_text("Working")
    wire.fault = lambda _: Fault(hold=released)
    try:
        either = re.compile("Waiting for the store to answer|The store is failing")
        expect(page.locator("#state")).to_have_text(either, timeout=40_000)
    finally:
        released.set()
    expect(page.locator("#state")).to_contain_text("Working")


def test_only_a_visible_page_has_the_store_probed(start, visit):
    page = visit(start())

    def next_query():
        with page.expect_request("**/api/stats*") as asked:
            pass
        return asked.value.url.partition("?")[2]

    assert next_query() == "history&probe"
    # A browser without a window has no hidden tabs.
    page.evaluate("Object.defineProperty(document, 'visibilityState', { value: 'hidden' }) && null")
    next_query()
    assert next_query() == "history"


def test_a_failed_write_is_not_a_recovery(direct, start, wire, path, visit):
    proxy = start()
    assert seed(direct, path, KiB) == proxy.client.get(path).body
    page = visit(proxy)
    expect(page.locator("#state")).to_have_text("Working")
    seen = states_seen(page)
    wire.close()
    assert proxy.client.put(path, b"new").status >= 500
    next_answer(page)
    assert page.locator("#state").text_content() == "The store is failing"
    next_answer(page)
    assert page.locator("#upstreams .badge").text_content() == "failing"
    assert "Working again" not in seen()


@pytest.mark.parametrize(("status", "code"), [(403, "AccessDenied"), (301, "PermanentRedirect")])
def test_a_store_that_refuses_everything_is_failing(start, visit, status, code):
    refusal = f"<Error><Code>{code}</Code><Message>No.</Message></Error>".encode()
    with Mock(lambda _: (status, {"Content-Type": "application/xml"}, refusal)) as store:
        proxy = start(s3_upstream(store.server_port))
        page = visit(proxy)
        seen = states_seen(page)
        expect(page.locator("#state")).to_have_text(re.compile("Ready|The store is failing"))
        assert all(proxy.client.get(f"/lake/trips/{number % 5}.parquet").status >= 300 for number in range(25))
        expect(page.locator("#state")).to_have_text("The store is failing")
        expect(page.locator("#cause")).to_contain_text(re.compile(f"{status}|{code}"))
        # A probe gets the same refusal, which must not pass for a recovery.
        asked = len(store.log)
        for _ in range(5):
            if len(store.log) == asked:
                next_answer(page)
        assert len(store.log) > asked
        next_answer(page)
        assert page.locator("#upstreams .badge").text_content() == "failing"
        assert not seen() & {"Working", "Working again"}
        assert page.locator("#proposals pre").all_text_contents() == []


def test_every_failing_store_is_named(start, store, wire, visit):
    other = Wire(store.port)
    proxy = start(
        s3_upstream(store.port, "sound")
        | s3_upstream(wire.port, "east", url="s3://east", bucket="east")
        | s3_upstream(other.port, "west", url="s3://west", bucket="west")
    )
    try:
        wire.close()
        page = visit(proxy)
        expect(page.locator("#state")).to_have_text("1 of 3 stores is failing")
    finally:
        other.close()
    expect(page.locator("#state")).to_have_text("2 of 3 stores are failing")
    expect(page.locator("#cause p")).to_contain_text(["east (s3://east/ at", "west (s3://west/ at"])
    expect(page.locator("#cause")).not_to_contain_text("sound")


def test_errors_are_not_savings(start, wire, bucket, path, visit):
    proxy = start({"freshness.list_max_age": "1h"})
    assert {proxy.client.get(f"/{bucket}/absent").status for _ in range(5)} == {404}
    wire.close()
    assert {reply.status for reply in together(proxy.client.get, [path] * 20)} == {503}
    page = visit(proxy)
    expect(page.locator("#failed")).to_have_text("20 requests failed")
    expect(page.locator("#hit-ratio")).to_have_text("–")
    expect(page.locator("#saved-bytes")).to_have_text("0 B")
    expect(page.locator("#saved-requests")).to_have_text("0")
    expect(page.locator("#saved-money")).to_have_text("$0")


def test_money_is_shown_by_what_saved_it(direct, start, bucket, path, visit):
    proxy = start({"freshness.max_age": "1h", "freshness.list_max_age": "1h"})
    data = seed(direct, path, KiB)
    assert [proxy.client.get(path).body for _ in range(3)] == [data] * 3
    assert {proxy.client.get(f"/{bucket}?list-type=2").status for _ in range(2)} == {200}
    page = visit(proxy)
    expect(page.locator("#money p")).to_have_text(["2 GETs", "1 LIST", re.compile("KiB")])
    expect(page.locator("#saved-money")).to_have_text(re.compile(r"^\$0\.000\d*[1-9]$"))
    expect(page.locator("#reason")).to_be_hidden()

    amounts = {"currency": "EUR", "total": 1234.5, "gets": 0.00004, "lists": -0.0123, "bytes": -1e-12}
    edit_answers(page, "**/api/stats*", lambda stats: stats["saved"].update(money=amounts))
    expect(page.locator("#saved-money")).to_have_text("EUR 1,234.50")
    expect(page.locator("#money strong")).to_have_text(["EUR 0.00004", "−EUR 0.012", "EUR 0"])


def test_a_negative_saving_has_a_reason(direct, start, bucket, path, visit):
    proxy = start()
    seed(direct, path, 2 * MiB)
    assert run("warm", f"s3://{bucket}/", "--admin", proxy.admin.url)[0] == 0
    page = visit(proxy)
    expect(page.locator("#saved-bytes")).to_have_text("−2 MiB")
    expect(page.locator("#reason")).to_contain_text("warm")
    expect(page.locator("#warmed")).to_contain_text("1 object (2 MiB)")


def test_a_small_range_that_is_read_twice_is_a_hit(direct, start, path, visit):
    proxy = start()
    seed(direct, path, 2 * MiB)
    assert {proxy.client.get(path, span(MiB + 5, 100)).status for _ in range(2)} == {206}
    page = visit(proxy)
    expect(page.locator("#hit-ratio")).to_have_text("50%")
    is_negative = page.locator("#saved-bytes").text_content().startswith("−")
    expect(page.locator("#reason")).to_be_visible(visible=is_negative)


def test_a_snapshot_is_the_first_advice(direct, start, path, visit):
    proxy, data = start(), seed(direct, path, 2 * MiB)
    assert [proxy.client.get(path).body for _ in range(4)] == [data] * 4
    page = visit(proxy)
    snapshot = {"reason": "Nothing <b>changed</b>.", "command": "nearside run -- 'a b'", "risk": "Old data."}
    edit_answers(page, "**/api/explain", lambda explanation: explanation.update(snapshot=snapshot))
    expect(page.locator("#proposals pre")).to_contain_text([snapshot["command"], "max_age"])
    expect(page.locator("#proposals article").first.locator("p")).to_have_text([snapshot["reason"], "Risk: Old data."])


def test_the_demo_names_its_bucket_and_its_own_traffic(tmp_path, visit):
    admin = Client(free_port())
    listeners = "--listen", "127.0.0.1:0", "--admin-listen", f"127.0.0.1:{admin.port}"
    demo = Process([BINARY, "demo", *listeners], tmp_path / "log")
    try:
        demo.wait_for(lambda: "Ctrl-C" in demo.log.read_text(), "demo")
        page = visit(SimpleNamespace(admin=admin))
        expect(page.locator("#state")).to_have_text("Working")
        expect(page.locator("#note")).to_contain_text(re.compile(r"s3://demo|bucket\b.*\bdemo"))
        expect(page.locator("#note")).to_contain_text(re.compile("own|itself"))
        assert is_on_the_first_screen(page, "#note")
    finally:
        demo.kill()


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
    expect(page.locator("#prefetched")).to_contain_text(re.compile(r"fetched [\d.]+ MiB before clients asked"))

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


def test_a_tap_and_the_keyboard_snap_to_points_with_a_value(direct, start, path, visit):
    proxy, data = start(), seed(direct, path, MiB)
    page = visit(proxy, **PHONE)
    when, chart, dots = page.locator("#hits time"), page.locator("#hits svg"), page.locator("#hits .dot")
    legend = page.locator("#hits li").last
    # A miss and a hit make two lone dots, with idle points before, between and after them.
    for number in (1, 2):
        next_answer(page)
        assert proxy.client.get(path).body == data
        expect(dots).to_have_count(number)
        expect(legend).to_have_text("from the cache –")
    expect(when).to_have_text("now")

    chart.tap(position={"x": 60, "y": 50})
    expect(when).to_have_text(CLOCK)
    expect(legend).to_have_text("from the cache 0%")
    chart.tap(position={"x": chart.bounding_box()["width"] - 2, "y": 100})
    expect(legend).to_have_text("from the cache 100%")
    next_answer(page)
    expect(legend).to_have_text("from the cache 100%")
    for key, ratio in ("ArrowLeft", "0%"), ("ArrowLeft", "0%"), ("ArrowRight", "100%"):
        chart.press(key)
        expect(legend).to_have_text(f"from the cache {ratio}")


def test_the_chart_gives_about_the_time_that_reads_take(direct, start, wire, path, visit):
    proxy, data = start(), seed(direct, path, KiB)
    page, wire.latency, times = visit(proxy), 0.053, []
    for _ in range(60):
        began = time.monotonic()
        assert proxy.client.get(path).body == data
        times.append(1000 * (time.monotonic() - began))
    next_answer(page)
    page.locator("#latency svg").hover(position={"x": 60, "y": 50})
    shown = re.search(r"median (\d\d0*) ms", page.locator("#latency ul").text_content())
    # The client's own clock gives the upper bound, so a busy machine widens it.
    assert shown and 50 <= int(shown[1]) <= 1.1 * max(times)


def test_nothing_says_now_after_the_proxy_has_stopped(direct, start, path, visit):
    proxy = start()
    assert seed(direct, path, MiB) == proxy.client.get(path).body
    page = visit(proxy)
    next_answer(page)
    expect(page.locator(".chart time")).to_have_text(["now"] * 3)
    proxy.process.stop()
    expect(page.locator("#state")).to_have_text("The proxy does not answer")
    expect(page.locator(".chart time")).to_have_text([CLOCK] * 3)
    texts = page.locator(".chart svg text, #upstreams p").all_text_contents()
    labels = [chart.get_attribute("aria-label") for chart in page.locator(".chart svg").all()]
    assert not re.search(r"\b(now|ago)\b", " ".join(texts + labels))
    proxy.start()
    expect(page.locator(".chart time")).to_have_text(["now"] * 3)


def contrast(one, other):
    """The ratio between two colours, as WCAG defines it."""

    def luminance(colour):
        linear = [part / 255 / 12.92 if part <= 10 else ((part / 255 + 0.055) / 1.055) ** 2.4 for part in colour]
        return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]

    darker, lighter = sorted(map(luminance, (one, other)))
    return (lighter + 0.05) / (darker + 0.05)


def painted(element, *properties):
    """The colour that results from painting these properties of an element, in order, on its card."""
    script = """(element, properties) => {
        const canvas = new OffscreenCanvas(1, 1).getContext("2d");
        const card = getComputedStyle(element.closest("section")).backgroundColor;
        for (const colour of [card, ...properties.map((name) => getComputedStyle(element)[name])]) {
            canvas.fillStyle = colour;
            canvas.fillRect(0, 0, 1, 1);
        }
        return [...canvas.getImageData(0, 0, 1, 1).data.slice(0, 3)];
    }"""
    return element.evaluate(script, list(properties))


def middle_pixel(element):
    """Taken from a picture, since a script cannot ask for the colours inside a progress bar."""
    script = """async (element, png) => {
        const picture = await createImageBitmap(new Blob([new Uint8Array(png)]));
        const canvas = new OffscreenCanvas(picture.width, picture.height).getContext("2d");
        canvas.drawImage(picture, 0, 0);
        return [...canvas.getImageData(picture.width / 2, picture.height / 2, 1, 1).data.slice(0, 3)];
    }"""
    return element.evaluate(script, list(element.screenshot(caret="initial")))


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_every_badge_can_be_read(start, visit, scheme):
    page = visit(start(), color_scheme=scheme)

    def one_of_each(stats):
        store = stats["upstreams"][0] | {"checked_seconds_ago": 1}
        stats["upstreams"] = [store | {"health": health} for health in ("idle", "healthy", "degraded", "failing")]
        stats["upstreams"].append(store | {"health": "healthy", "checked_seconds_ago": 600})

    edit_answers(page, "**/api/stats*", one_of_each)
    badges = page.locator(".badge")
    expect(badges).to_have_text(["idle", "healthy", "degraded", "failing", "unknown"])
    for badge in badges.all():
        ground, ink = painted(badge, "backgroundColor"), painted(badge, "backgroundColor", "color")
        assert contrast(ground, ink) >= 4.5, badge.text_content()


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_an_empty_bar_does_not_look_full(direct, start, path, visit, scheme):
    proxy = start()
    assert seed(direct, path, KiB) == proxy.client.get(path).body
    page = visit(proxy, color_scheme=scheme)
    expect(page.locator("#reads")).to_contain_text("miss1")
    full = page.locator("#reads progress.miss")
    card = painted(full)
    assert contrast(middle_pixel(full), card) >= 3
    empty = page.locator("#reads progress:not(.miss)").all()
    assert len(empty) == 5 and all(contrast(middle_pixel(bar), card) < 1.5 for bar in empty)


def test_a_changed_token_is_asked_for_once(start, visit):
    proxy = start({"auth.admin_token": "sésame"})
    assert run("stats", "--admin", proxy.admin.url, env={"NEARSIDE_AUTH__ADMIN_TOKEN": "sésame"})[0] == 0
    page = visit(proxy, http_credentials={"username": "anyone", "password": "sésame"})
    proxy.restart({"auth.admin_token": "another"})
    expect(page.locator("#state")).to_have_text("Token refused")
    expect(page.locator("#cause")).to_contain_text("password field")
    asked = []
    page.on("request", asked.append)
    page.wait_for_timeout(4500)
    assert asked == []


def test_a_prompt_for_the_token_is_not_taken_for_an_outage(start, visit):
    proxy = start({"auth.admin_token": "open-sesame"})
    page = visit(proxy, http_credentials={"username": "anyone", "password": "open-sesame"})
    seen, held = states_seen(page), []
    # A browser with a window holds a request while it prompts. One without a window never prompts, so this stands in.
    page.route("**/api/stats?history*", lambda route: route.continue_() if held else held.append(route))
    expect(page.locator("#state")).to_have_text("Token refused")
    expect(page.locator("#cause")).to_contain_text("password field")
    held[0].continue_()
    expect(page.locator("#state")).to_have_text("Working")
    assert "The proxy does not answer" not in seen()


def test_a_frozen_proxy_is_not_taken_for_a_refused_token(start, visit):
    proxy = start({"auth.admin_token": "open-sesame"})
    page = visit(proxy, http_credentials={"username": "anyone", "password": "open-sesame"})
    proxy.process.child.send_signal(signal.SIGSTOP)
    expect(page.locator("#state")).to_have_text("The proxy does not answer", timeout=40_000)
    proxy.process.child.send_signal(signal.SIGCONT)
    expect(page.locator("#state")).to_have_text("Working")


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
    paths = [f"/{folder}/part-{number}.parquet" for folder in folders for number in range(8)]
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
