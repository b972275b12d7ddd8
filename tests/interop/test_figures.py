"""The figures of `stats`, and the advice of `explain`, are true of what happened."""

import json
import signal
import time
import tomllib

import pytest
from clients import Target, iceberg_catalog, iceberg_options
from clients.workloads import rows
from pyiceberg.table import StaticTable
from rig.deploy import ROOT
from rig.mock import Mock
from rig.process import wait_until
from rig.proxy import run, s3_upstream
from rig.s3 import path_of
from rig.steps import KiB, MiB, blob, seed
from rig.store import ACCESS_KEY, SECRET_KEY
from test_explain import explanation, is_cached, listing, paste, proposed_rules
from test_small_objects import fill


def stats(proxy):
    return json.loads(run("stats", "--json", "--admin", proxy.admin.url)[1])


def savings(proxy):
    seen = stats(proxy)
    return seen["saved"]["bytes"], seen["saved"]["requests"], seen["saved"]["money"]["total"], seen["hit_ratio"]


def test_errors_are_not_savings(start, wire, path):
    proxy = start({"freshness.list_max_age": "1m"})
    assert {proxy.client.get(path).status for _ in range(5)} == {404}
    assert savings(proxy) == (0, 0, 0, None) and stats(proxy)["failed_requests"] == 0
    wire.close()
    assert {proxy.client.get(path + "2").status for _ in range(5)} == {503}
    assert savings(proxy) == (0, 0, 0, None) and stats(proxy)["failed_requests"] == 5


def test_savings_are_priced_by_kind(direct, start, bucket, path):
    prices = {"currency": "€", "per_1000_gets": 1000, "per_1000_lists": 10_000, "per_gib": 1024}
    ages = {"freshness.max_age": "1h", "freshness.list_max_age": "1h"}
    proxy = start(ages | {f"prices.{key}": value for key, value in prices.items()})
    seed(direct, path, MiB)
    assert {proxy.client.get(target).status for target in [listing(bucket, "none/")] * 3 + [path] * 4} == {200}
    money = stats(proxy)["saved"]["money"]
    assert [money[kind] for kind in ("gets", "lists", "bytes", "total")] == pytest.approx([3, 20, 3, 26], abs=0.01)
    assert "€26.00 (bytes €3.00, GETs €3.00, LISTs €20.00)" in run("stats", "--admin", proxy.admin.url)[1]


def test_a_small_range_read_twice_is_one_hit_and_its_loss_has_a_reason(direct, start, path):
    proxy = start()
    seed(direct, path, MiB)
    assert {proxy.client.get(path, "500000-500099").status for _ in range(2)} == {206}
    seen = stats(proxy)
    assert seen["hit_ratio"] == 0.5 and seen["saved"]["bytes"] < 0 and "rounds ranges up" in seen["saved"]["reason"]


def test_a_warm_is_a_loss_with_a_reason_and_then_a_hit(direct, start, bucket, path):
    proxy = start()
    seed(direct, path, 4 * MiB)
    assert run("warm", f"s3://{bucket}", "--admin", proxy.admin.url)[0] == 0
    saved = stats(proxy)["saved"]
    assert saved["money"]["total"] < 0 and "has loaded 4.0 MiB" in saved["reason"]
    assert proxy.client.get(path).status == 200
    assert stats(proxy)["hit_ratio"] == 1


def test_one_failed_write_is_a_failing_store_until_a_success_follows(direct, start, wire, path):
    proxy = start()
    assert proxy.client.put(path).status == 200
    wire.close()
    assert proxy.client.put(path).status == 503 and stats(proxy)["upstreams"][0]["health"] == "failing"
    wire.open()
    assert proxy.client.put(path).status == 200 and stats(proxy)["upstreams"][0]["health"] == "degraded"


@pytest.mark.parametrize("status, code", [(301, "PermanentRedirect"), (403, "AccessDenied"), (404, "NoSuchBucket")])
def test_a_store_that_refuses_everything_is_failing_and_gets_no_rule(start, status, code):
    with Mock(lambda _: (status, {}, f"<Error><Code>{code}</Code></Error>".encode())) as store:
        proxy = start(s3_upstream(store.server_port))
        assert all(proxy.client.get(f"/lake/set/{n % 6}.jpg").status >= 300 for n in range(24))
        (upstream,) = stats(proxy)["upstreams"]
        assert upstream["health"] == "failing" and code in upstream["last_error"]["cause"]
        assert savings(proxy) == (0, 0, 0, None) and explanation(proxy)["proposals"] == []


def test_probes_are_sent_only_when_asked_for_and_are_no_cost_of_the_cache(direct, start, wire, path):
    proxy = start()
    assert seed(direct, path, KiB) == proxy.client.get(path).body
    before, _ = savings(proxy), wire.take()
    time.sleep(5.1)
    assert stats(proxy)["upstreams"][0]["checked_seconds_ago"] >= 5 and wire.take() == []
    for _ in range(5):
        proxy.admin.get("/api/stats?probe")
    wait_until(lambda: stats(proxy)["upstreams"][0]["checked_seconds_ago"] < 5, "a probe")
    assert [(each.target, each.sent) for each in wire.take()] == [(path, 1)] and savings(proxy) == before


def test_what_was_uploaded_and_then_only_read_gets_a_rule(start, wire, bucket):
    proxy, wire.latency = start(), 0.01
    paths = [f"/{bucket}/set/a/{n}.jpg" for n in range(8)]
    assert proxy.client.get(listing(bucket, "set/")).status == 200
    for path in paths:
        assert proxy.client.head(path).status == 404 and proxy.client.put(path, blob(KiB)).status == 200
    assert {proxy.client.get(target).status for target in [listing(bucket, "set/"), *paths] * 2} == {200}
    (rule,) = proposed_rules(proxy).values()
    assert rule == {"match": f"{bucket}/set/a/[0-9]*.jpg", "max_age": "5m"}
    assert proxy.client.put(paths[0], b"other").status == 200 and proxy.client.get(paths[0]).status == 200
    assert proposed_rules(proxy) == {}


@pytest.mark.parametrize("folder", ["प्रशिक्षण", "داده\u200cها", "🧑\u200d🔬", "a\u202eb"])
def test_a_prefix_in_any_script_gets_a_rule_that_works(direct, start, wire, bucket, folder):
    proxy, wire.latency = start(), 0.01
    paths = list(fill(direct, bucket, (f"{folder}/{n}.jpg" for n in range(6))))
    assert {proxy.client.get(path).status for path in paths * 2} == {200}
    printed = run("explain", "--admin", proxy.admin.url)[1]
    (rule,) = tomllib.loads(printed[printed.index("[rules.") :])["rules"].values()
    assert rule["match"] == f"{bucket}/{folder}/[0-9]*.jpg"
    paste(proxy)
    assert is_cached(proxy, paths[0])


def test_every_offered_block_can_be_added_to_the_annotated_file(direct, configure, wire, bucket):
    proxy, wire.latency = configure(), 0.01
    proxy.config.write_text((ROOT / "config/nearside.toml").read_text())
    env = {f"NEARSIDE_{key.upper().replace('.', '__')}": str(value) for key, value in proxy.settings.items()}
    proxy.start(env=env)
    paths = list(fill(direct, bucket, (f"set/{n}.jpg" for n in range(30))))
    assert {proxy.client.get(path).status for path in paths} == {200}
    printed = run("explain", "--admin", proxy.admin.url)[1]
    blocks = printed[printed.index("\n# ") :]
    assert all(each in blocks for each in ("[prefetch]", "restart", "[rules.", "SIGHUP"))
    others = '[prefetch]\nenabled = false\n[cache]\nmemory = "2048MiB"\n'
    proxy.config.write_text(proxy.config.read_text() + blocks + others)
    proxy.process.child.send_signal(signal.SIGHUP)
    wait_until(lambda: "reloaded" in proxy.process.log.read_text(), "an answer to SIGHUP")
    assert "not reloaded" not in proxy.process.log.read_text() and is_cached(proxy, paths[0])


def test_a_table_that_is_opened_often_gets_an_age_for_its_write_once_files(start, wire, bucket, tmp_path):
    proxy, wire.latency = start(), 0.01
    via = Target(proxy.client.url, ACCESS_KEY, SECRET_KEY, bucket)
    catalog = iceberg_catalog(via, tmp_path)
    catalog.create_namespace("shop")
    table = catalog.create_table("shop.orders", rows(0, 1).schema)

    def append_and_scan(appends):
        """The requests of the scan that reach the store, other than for the table's pointer."""
        for _ in range(appends):
            table.append(rows(0, 100))
        time.sleep(1.1)
        wire.take()
        assert len(StaticTable.from_metadata(table.metadata_location, iceberg_options(via)).scan().to_arrow()) >= 600
        return [each.target for each in wire.take() if ".metadata.json" not in each.target]

    assert all(len(append_and_scan(appends)) >= 12 for appends in (6, 1, 0))
    rules = proposed_rules(proxy).values()
    assert {rule["max_age"] for rule in rules} == {"1h"} and not any("json" in rule["match"] for rule in rules)
    paste(proxy)
    append_and_scan(0)
    assert append_and_scan(0) == []


def test_explain_says_why_a_name_is_or_is_not_cached(direct, start, bucket):
    rules = {"off.match": f"{bucket}/off/**", "off.cache": False, "set.match": f"{bucket}/**", "set.max_age": "5m"}
    proxy = start({f"rules.{key}": value for key, value in rules.items()} | {"prefetch.enabled": False})
    for key in "off/1", "a b/whole*", "part", "unread", "t/_delta_log/1.json":
        seed(direct, path_of(bucket, key), MiB)
    assert direct.put(f"/{bucket}/secret", b"x", {"cache-control": "no-store"}).status == 200
    assert proxy.client.get(path_of(bucket, "a b/whole*")).status == 200
    assert proxy.client.get(f"/{bucket}/part", f"{512 * KiB}-{768 * KiB - 1}").status == 206

    def explained(key, *flags):
        status, output = run("explain", f"s3://{bucket}/{key}", "--admin", proxy.admin.url, *flags)
        assert status == 0, output
        return output

    for key, phrases in {
        "off/1": ["rules.off applies", "cache = false"],
        "a b/whole*": ["rules.set applies", "up to 5m old", "Cached: all 1.0 MiB"],
        "part": ["Partly cached: 256.0 KiB of 1.0 MiB"],
        "unread": ["Not cached yet"],
        "secret": ["ignore_no_store"],
        "absent": ["404"],
        "t/_delta_log/1.json": ["commit log"],
    }.items():
        assert all(phrase in explained(key) for phrase in phrases), explained(key)
    seed(direct, path_of(bucket, "a b/whole*"), MiB, "another version")
    seen = json.loads(explained("a b/whole*", "--json"))
    assert (seen["rule"], seen["size"], seen["cached_bytes"]) == ("set", MiB, 0)
