"""The chart's HAProxy configuration before three real nodes."""

import contextlib
import http.client
import itertools
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from rig.deploy import chart, config_file
from rig.dns import NameServer
from rig.process import Process, free_port, wait_until
from rig.proxy import BINARY, s3_upstream
from rig.steps import KiB, MiB, attempt, delete_many, seed, span, together
from rig.tier import KEY, SECRET, SHARED_SECRET, Tier, is_up, start_router
from rig.wire import Fault, body_bytes

SIZE = 512 * KiB
PART = span(0, 4 * KiB)
AWAKE = 5  # seconds; a sidecar takes no answer from before its own start, which would hide what a test looks for


@pytest.fixture
def open_tier(wire, tmp_path):
    with Tier() as tier:
        yield lambda *values: tier.start(tmp_path / "tier", wire.port, *values) or tier


@pytest.fixture
def tier(open_tier):
    return open_tier()


@pytest.fixture
def objects(direct, bucket):
    return {path: seed(direct, path, SIZE) for path in (f"/{bucket}/part-{number}" for number in range(36))}


@pytest.fixture
def sidecar(tier, start):
    return lambda: start(s3_upstream(tier.client.port, access_key_id=KEY, secret_access_key=SECRET)).client


@pytest.fixture(params=["directly", "through a sidecar"])
def reader(request, tier, sidecar):
    return tier.client if request.param == "directly" else sidecar()


def owner(tier, path):
    """The number of the node that the router sends this path to."""
    before = [node.metric("requests_total", operation="HeadObject") for node in tier.nodes]
    assert tier.client.head(path).status == 200
    after = [node.metric("requests_total", operation="HeadObject") for node in tier.nodes]
    (number,) = (number for number in range(3) if after[number] > before[number])
    return number


def read_all(client, objects):
    assert all(client.get(path).body == data for path, data in objects.items())


def test_each_object_is_fetched_once_in_all(tier, wire, objects, sidecar, bucket):
    clients = [tier.client, tier.add_router()[0], sidecar(), sidecar()]
    assert all(client.get(f"/{bucket}?list-type=2").status == 200 for client in clients)
    wire.take()
    together(lambda client: read_all(client, objects), clients)
    assert body_bytes(wire.take()) == len(objects) * SIZE
    assert all(node.metric("upstream_bytes_total") >= SIZE for node in tier.nodes)


def test_with_the_shared_key_one_object_is_spread_over_the_nodes(open_tier, start, wire, store, direct):
    tier, path = open_tier("sharedCache.enabled=true"), f"/{store.new_bucket(name='striped-tier')}/weights"
    data = seed(direct, path, 96 * MiB)
    key = {"shared_cache.access_key_id": "shared", "shared_cache.secret_access_key": SHARED_SECRET}
    sidecars = [start({"shared_cache.url": each.url} | key).client for each in (tier.stripes, tier.client)]
    assert all(client.get(path).body == data for client in (tier.client, *sidecars))
    assert body_bytes(wire.take()) <= 1.1 * len(data)
    assert all(node.metric("upstream_bytes_total") >= 8 * MiB for node in tier.nodes)


def test_the_tier_wants_its_key(tier, direct, path):
    seed(direct, path, 100)
    clients = tier.client, tier.client.but(secret_key="wrong"), tier.client.but(access_key="")
    assert [client.get(path).status for client in clients] == [200, 403, 403]


def test_killing_a_node_under_load_loses_only_its_share(tier, wire, objects):
    owners = {path: owner(tier, path) for path in objects}
    read_all(tier.client, objects)
    wire.take()
    stop, done, failed = threading.Event(), [], []

    def load(offset):
        for path in itertools.islice(itertools.cycle(objects), offset, None):
            reply = attempt(lambda path=path: tier.client.get(path))
            if reply and reply.status == 200:
                assert reply.body == objects[path]
                done.append(path)
            else:
                failed.append(path)
            if stop.is_set():
                return

    with ThreadPoolExecutor(4) as pool:
        readers = [pool.submit(load, offset) for offset in range(0, 36, 9)]
        try:
            wait_until(lambda: len(done) > len(objects), "load", 60)
            tier.nodes[0].process.kill()
            tier.wait_until_seen(0, up=False)
        finally:
            stop.set()
        for each in readers:
            each.result()
    read_all(tier.client, objects)
    # Only a body that was on its way may break.
    assert len(failed) <= len(readers) and all(owners[path] == 0 for path in failed)
    assert {each.target for each in wire.take() if each.sent} == {path for path in objects if owners[path] == 0}


def test_all_spellings_of_a_key_meet_on_one_node(tier, direct, bucket):
    for number in range(8):
        seed(direct, f"/{bucket}/day%3D{number}/a%2Bb", 100)
        spellings = f"day%3D{number}/a%2Bb", f"day={number}/a+b", f"%64ay%3d{number}%2Fa%2bb"
        assert len({owner(tier, f"/{bucket}/{key}") for key in spellings}) == 1


def test_a_batch_delete_is_seen_on_every_node(reader, objects, bucket):
    read_all(reader, objects)
    etags = {path: reader.head(path).etag for path in objects}
    assert delete_many(reader, bucket, [path.rpartition("/")[2] for path in objects]).status == 200
    asks = itertools.cycle([False, True])
    replies = [reader.get(path, PART, {"if-match": etag} if next(asks) else {}) for path, etag in etags.items()]
    assert {reply.status for reply in replies} == {404}


def test_a_direct_client_sees_a_batch_delete_whatever_age_it_allows(tier, objects, bucket):
    read_all(tier.client, objects)
    assert delete_many(tier.client, bucket, [path.rpartition("/")[2] for path in objects]).status == 200
    assert {tier.client.get(path, PART, {"cache-control": "max-age=3600"}).status for path in objects} == {404}


def test_the_router_on_ipv6_alone(tmp_path):
    port, node_port, admin_port = free_port(), free_port(), free_port()
    listeners = "--listen", f"[::1]:{node_port}", "--admin-listen", f"[::1]:{admin_port}"
    text = config_file(chart("nodes.replicas=1"), "haproxy.cfg")
    text = text.replace(":9800 port 9801", f":{node_port} port {admin_port}")
    with contextlib.ExitStack() as cleanup:
        node = Process([BINARY, "serve", "--upstream", "memory://", *listeners], tmp_path / "node.log")
        cleanup.callback(node.kill)
        router = start_router(tmp_path, text, "::1", port, cleanup.enter_context(NameServer(address="::1")))
        cleanup.callback(router.kill)
        router.wait_for(lambda: "::1" in router.log.read_text() and is_up(router, 0), "HAProxy")
        client = cleanup.enter_context(contextlib.closing(http.client.HTTPConnection("::1", port, timeout=30)))
        client.request("GET", "/")
        assert b"<ListAllMyBucketsResult" in client.getresponse().read()


def test_without_confirm_reads_a_node_relies_on_what_it_knows(open_tier, wire, direct, path):
    tier = open_tier("router.confirmReads=false")
    data = seed(direct, path, SIZE)
    assert tier.client.get(path).body == data
    wire.take()
    assert tier.client.get(path, "1-99").body == data[1:100] and not wire.take()


def test_a_listing_opens_the_new_versions(reader, direct, objects, bucket):
    read_all(reader, objects)
    newer = {path: seed(direct, path, 8 * KiB, "newer") for path in objects}
    assert reader.get(f"/{bucket}?list-type=2").status == 200
    assert all(reader.get(path, PART).body == data[: 4 * KiB] for path, data in newer.items())


def test_a_listing_opens_the_new_versions_for_a_sidecar_that_never_read_them(tier, sidecar, direct, objects, bucket):
    newcomer = sidecar()
    time.sleep(AWAKE)
    read_all(tier.client, objects)
    newer = {path: seed(direct, path, 8 * KiB, "newer") for path in objects}
    assert newcomer.get(f"/{bucket}?list-type=2").status == 200
    assert all(newcomer.get(path, PART).body == data[: 4 * KiB] for path, data in newer.items())


def test_a_node_that_returns_does_not_serve_what_was_replaced(tier, reader, direct, path):
    seed(direct, path, SIZE)
    number = owner(tier, path)
    assert reader.get(path).status == 200
    child = tier.nodes[number].process.child
    child.send_signal(signal.SIGSTOP)  # as in a partition, it keeps all that it knew
    tier.wait_until_seen(number, up=False)
    newer = seed(reader, path, SIZE, "newer")
    child.send_signal(signal.SIGCONT)
    tier.wait_until_seen(number, up=True)
    assert reader.get(path, PART).body == newer[: 4 * KiB]
    assert owner(tier, path) == number


def test_a_sidecar_reads_from_the_tier_without_the_store(sidecar, wire, direct, path):
    data = seed(direct, path, 4 * MiB)
    first, second = sidecar(), sidecar()
    time.sleep(AWAKE)
    assert first.get(path).body == data
    wire.take()
    assert second.get(path, span(MiB, 2 * MiB)).body == data[MiB : 3 * MiB]
    assert not wire.take()


def test_a_write_whose_node_dies_is_not_sent_again(tier, wire, direct, path):
    seed(direct, path, 100)
    node, hold = tier.nodes[owner(tier, path)], threading.Event()
    wire.take()
    wire.once(Fault(hold=hold), "PUT")
    with ThreadPoolExecutor(1) as pool:
        write = pool.submit(attempt, lambda: tier.client.put(path, b"once"))
        wait_until(lambda: any(each.status for each in wire.log), "the write reaches the store")
        node.process.kill()
        reply = write.result()
    hold.set()
    assert reply is None or reply.status == 502
    assert [each.method for each in wire.take()] == ["PUT"]
    assert tier.client.get(path).body == b"once"
