"""The chart's cache on every node: its own files and commands, as processes on six loopback addresses."""

import contextlib
import hashlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from rig.daemonset import DaemonSet
from rig.process import wait_until
from rig.steps import KiB, MiB, blob, put_in_parts, seed, span, together
from rig.tier import SHARED_SECRET
from rig.wire import Fault, Wire, body_bytes

SIZE = 192 * MiB


@pytest.fixture
def start_nodes(store, tmp_path):
    with contextlib.ExitStack() as stack:

        def start_nodes(count, *values):
            nodes = DaemonSet(tmp_path / "nodes", lambda: Wire(store.port), {"cache.memory": "256MiB"}, *values)
            return stack.enter_context(nodes).start(count)

        yield start_nodes
    assert not any("panicked at" in log.read_text() for log in tmp_path.glob("nodes/*/nearside.log"))


@pytest.fixture(scope="module")
def model(store):
    """A path and its digest. The path is fixed, so each node's share is the same in every run."""
    path, data = f"/{store.new_bucket(name='every-node')}/weights", blob(SIZE)
    assert put_in_parts(store.client, path, data, 64 * MiB).status == 200
    return path, hashlib.sha256(data).digest()


def load(client, path, halfway=lambda: None):
    digest = hashlib.sha256()
    with client.stream(path) as body:
        digest.update(body.read(SIZE // 2))
        halfway()
        return hashlib.file_digest(body, lambda: digest).digest()


def owners(nodes, asker, path):
    """The name of the machine that this one's balancer picks, for each of 60 stripes."""
    picked = []
    for number in range(60):
        headers = {"x-nearside-stripe": f"stripe-{number}", "cache-control": "no-cache"}
        before = [len(each.wire.log) for each in nodes.machines]
        assert nodes.stripes(asker).get(path, "0-9", headers).status == 206
        (name,) = (each.name for each, had in zip(nodes.machines, before, strict=True) if len(each.wire.log) > had)
        picked.append(name)
    return picked


def test_six_nodes_fetch_a_model_once_and_a_rolling_restart_leaves_them_warm(start_nodes, model):
    nodes, (path, digest) = start_nodes(6), model
    assert together(lambda machine: load(machine.client, path), nodes.machines) == [digest] * 6
    fetched = nodes.fetched()
    assert sum(fetched) <= 1.1 * SIZE and max(fetched) <= 0.4 * SIZE

    for machine in nodes.machines:
        assert machine.proxy.process.stop() == 0
        machine.balancer.kill_tree()
        nodes.start_pod(machine)
    nodes.wait_until_agreed()
    # A new machine has nothing of its own, so all that it does not fetch comes from the disks of the others.
    newcomer = nodes.add()
    nodes.wait_until_agreed()
    assert load(newcomer.client, path) == digest
    *old, new = nodes.fetched()
    assert sum(old) <= 0.05 * SIZE and new <= 0.4 * SIZE


@pytest.mark.parametrize("fault", ["killed", "added", "hanging"])
def test_no_read_fails_while_a_node_is(start_nodes, model, fault):
    nodes, (path, digest), go_on = start_nodes(6), model, threading.Event()
    readers, struck = list(nodes.machines), threading.Event()
    # The store stalls in mid-body until the fault has struck, so the fault always finds stripes under way.
    for machine in readers:
        machine.wire.fault = lambda each: Fault(hold=go_on, hold_after=MiB) if is_late(each) else None

    def is_late(exchange):
        return int(exchange.headers.get("range", "bytes=0-")[6:].partition("-")[0]) >= SIZE // 4

    def stalled():
        return [each for each in readers if any(is_late(it) and it.sent and not it.done for it in each.wire.log)]

    with ThreadPoolExecutor(7) as pool:
        loads = {machine: pool.submit(load, machine.client, path, struck.wait) for machine in readers}
        try:
            wait_until(stalled, "a stripe is under way", 60)
            victim = stalled()[0]
            if fault == "added":
                # The balancers take seconds to learn of it, so the readers wait halfway in place of the store.
                go_on.set()
                newcomer = nodes.add()
                loads[newcomer] = pool.submit(load, newcomer.client, path)
                nodes.wait_until_agreed()
            else:
                (victim.kill if fault == "killed" else victim.hang)()
                del loads[victim]
        finally:
            go_on.set()
            struck.set()
        try:
            assert {each.result() for each in loads.values()} == {digest}
        finally:
            victim.resume()
    assert sum(nodes.fetched()) <= 2 * SIZE, "the others go on sharing"


def test_all_balancers_agree_and_only_the_stripes_of_a_lost_node_move(start_nodes, direct, path):
    seed(direct, path, KiB)
    nodes = start_nodes(3)
    first, second, third = nodes.machines
    before = owners(nodes, first, path)
    assert set(before) == {each.name for each in nodes.machines}
    assert owners(nodes, second, path) == before

    third.kill()
    nodes.publish([first, second])
    nodes.wait_until_agreed([first, second])
    assert {old for old, new in zip(before, owners(nodes, first, path), strict=True) if old != new} == {third.name}

    nodes.start_pod(third)
    nodes.wait_until_agreed()
    assert owners(nodes, first, path) == owners(nodes, third, path) == before


def test_a_sidecar_needs_the_key_and_keeps_its_own_identity(start_nodes, start, wire, direct, bucket):
    nodes = start_nodes(2, f"sharedCache.paths={{{bucket}/open/}}")
    path, closed = f"/{bucket}/open/data", f"/{bucket}/closed"
    data, stripes = seed(direct, path, 20 * MiB), nodes.stripes(nodes.machines[0])
    seed(direct, closed, KiB)
    stripe = span(0, KiB), {"x-nearside-stripe": "any"}
    assert stripes.get(path, *stripe).body == data[:KiB]
    refused = [
        stripes.but(access_key="").get(path, *stripe),
        stripes.but(secret_key="wrong").get(path, *stripe),
        stripes.get(closed, *stripe),
        stripes.but(port=nodes.ports[9800]).put(path, b"new"),
    ]
    assert [reply.status for reply in refused] == [403] * 4

    key = {"shared_cache.access_key_id": "shared", "shared_cache.secret_access_key": SHARED_SECRET}
    assert start({"shared_cache.url": stripes.url} | key).client.get(path).body == data
    assert body_bytes(wire.take()) <= 64 * KiB
    assert start({"shared_cache.url": stripes.url}).client.get(path).body == data
    assert body_bytes(wire.take()) >= len(data), "without the key, the bytes come from the store"
    wire.fault = lambda _: Fault(status=403)
    assert start({"shared_cache.url": stripes.url} | key).client.get(path).status == 403
