"""Finding an object's version through a slow, failing or circular upstream."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

from rig.process import wait_until
from rig.proxy import s3_upstream, toml
from rig.steps import MiB, seed
from rig.wire import Fault


def test_a_straggler_does_not_hold_up_later_readers(direct, via, wire, path):
    seed(direct, path, 10)
    holds = [threading.Event() for _ in range(3)]
    faults = (Fault(hold=hold) for hold in holds)
    wire.fault = lambda _: next(faults, None)
    with ThreadPoolExecutor(4) as pool:
        heads = []
        for count in 1, 2, 3:
            heads.append(pool.submit(via.head, path))
            wait_until(lambda count=count: len(wire.log) == count and wire.log[-1].status, "the store has answered")
        later = pool.submit(via.head, path)
        time.sleep(0.2)
        holds[1].set()
        assert later.result().status == 200 and not heads[0].done()
        for hold in holds:
            hold.set()


def test_what_stale_data_cannot_answer_asks_only_once(direct, start, wire, path):
    via = start({"freshness.stale_if_error": "1h", "freshness.range_max_age": "0s"}).client
    seed(direct, path, MiB)
    via.get(path, "0-9")
    wire.fault = lambda _: Fault(status=500)
    assert via.get(path, "0-9").headers["x-cache"] == "STALE"
    for ask in lambda: via.get(path), lambda: via.get(path, "0-9", {"if-match": '"other"'}):
        wire.take()
        assert ask().status == 500
        assert len(wire.take()) <= 5


def test_a_loop_through_two_proxies_is_refused(configure, start):
    first = configure()
    second = start(s3_upstream(first.port))
    first.config.write_text(toml(first.settings | s3_upstream(second.port)))
    assert first.start().client.get("/lake/a").code == "LoopDetected"
