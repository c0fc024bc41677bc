import multiprocessing
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import wait_until

from asyncrl import Ring, WorkerError, Workers

PAIR = {"n": ((), "int64"), "x": ((3,), "float32")}


def record(n):
    return {"n": n, "x": [n] * 3}


def produce(rank, ring, counts, width):
    with ring.writer(rank) as writer:
        for n in range(counts[rank]):
            if n % 3:
                writer.put({"who": rank, "n": n, "body": np.full(width, 7 * n + rank)})
            else:
                with writer.reserve() as slot:
                    slot["who"][...], slot["n"], slot["body"][:] = rank, n, 7 * n + rank


@given(
    counts=st.lists(st.integers(0, 300), min_size=1, max_size=4),
    slots=st.integers(1, 9),
    width=st.sampled_from([1, 33, 5000]),
    reads=st.lists(st.integers(0, 20), min_size=1, max_size=5),
)
def test_nothing_is_lost_repeated_reordered_or_torn(counts, slots, width, reads):
    fields = {"who": ((), "int8"), "n": ((), "int32"), "body": ((width,), "int64")}
    seen = [[] for _ in counts]

    def note(who, n, body):
        assert (body == 7 * n + who).all()
        seen[who].append(int(n))

    with Ring(fields, slots=slots, producers=len(counts)) as ring:
        with Workers(produce, count=len(counts), args=(ring, counts, width)), pytest.raises(EOFError):
            for size in reads * 2000:
                if size == 0:
                    with ring.read(timeout=20) as views:
                        note(**views)
                elif size == 1:
                    note(**ring.get(timeout=20))
                else:
                    for row in zip(*ring.get_batch(size, timeout=20).values(), strict=True):
                        note(*row)
        assert seen == [list(range(count)) for count in counts]


def test_timeouts_lose_nothing():
    with Ring(PAIR, slots=2) as ring:
        writer = ring.writer(0)
        with pytest.raises(TimeoutError):
            ring.get(timeout=0.01)
        writer.put(record(0))
        writer.put(record(1))
        with pytest.raises(TimeoutError):
            writer.put(record(9), timeout=0.01)
        with pytest.raises(TimeoutError):
            ring.get_batch(3, timeout=0.01)
        writer.put(record(2))
        writer.finish()
        assert ring.get()["n"] == 0
        assert ring.get_batch(5)["n"].tolist() == [1, 2]
        with pytest.raises(EOFError):
            ring.get_batch(1)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ({"n": 1, "x": [1, 2]}, r"'x' has shape \(2,\)"),
        ({"n": 1, "x": 1.0}, "shape"),
        ({"n": 1.5, "x": [1, 2, 3]}, "do not fit"),
        ({"n": "one", "x": [1, 2, 3]}, "'n'"),
        ({"n": 2**63, "x": [1, 2, 3]}, "'n' .* do not fit"),
        ({"n": 1, "x": [1, 1e300, 3]}, "'x' .* too large"),
        ({"n": 1, "x": np.array([1, -1e39, 3])}, "'x' .* too large"),
        ({"n": 1}, "keys"),
        ({"n": 1, "y": 1}, "keys"),
    ],
)
def test_a_bad_record_is_named_and_never_shows(bad, cause):
    with Ring(PAIR) as ring:
        writer = ring.writer(0)
        with pytest.raises(ValueError, match=cause):
            writer.put(bad)
        writer.put(record(4))
        assert ring.get()["x"].tolist() == [4, 4, 4]


def test_a_producer_killed_halfway_shows_no_half_record_and_its_lane_can_be_taken_again():
    def die_writing(ring):
        writer = ring.writer(0)
        writer.put(record(1))
        with writer.reserve() as slot:
            slot["n"][...] = 2
            os.kill(os.getpid(), signal.SIGKILL)

    with Ring(PAIR) as ring:
        child = multiprocessing.get_context("fork").Process(target=die_writing, args=(ring,))
        child.start()
        assert ring.get()["n"] == 1
        with pytest.raises(WorkerError, match="producer 0"):
            ring.get()
        child.join()
        ring.writer(0).put(record(3))
        assert ring.get()["n"] == 3


def test_a_producer_that_fails_before_it_takes_its_lane_ends_the_wait():
    with Ring(PAIR) as ring, Workers(lambda rank: 1 / 0), pytest.raises(WorkerError, match="ZeroDivisionError"):
        ring.get()


def test_a_producer_notices_that_its_consumer_has_gone():
    with Ring(PAIR, slots=1) as ring, Workers(lambda rank: int(ring.get()["n"])) as consumer:
        writer = ring.writer(0)
        writer.put(record(5))
        assert consumer.join() == [5]
        writer.put(record(6))
        with pytest.raises(BrokenPipeError):
            writer.put(record(7))


def test_a_lane_has_one_owner_who_can_hand_it_on():
    with Ring(PAIR) as ring:
        writer = ring.writer(0)
        with pytest.raises(WorkerError, match="lane 0 belongs to process"):
            Workers(lambda rank: ring.writer(0)).join()
        with Workers(lambda rank: (writer.put(record(1)), time.sleep(30))):
            assert ring.get()["n"] == 1
            with pytest.raises(RuntimeError, match="belongs to"):
                writer.put(record(2))


def test_a_process_spawned_by_multiprocessing_can_produce():
    with Ring({"who": ((), "int8"), "n": ((), "int32"), "body": ((2,), "int64")}, slots=2) as ring:
        child = multiprocessing.get_context("spawn").Process(target=produce, args=(0, ring, [9], 2))
        child.start()
        assert ring.get_batch(10, timeout=60)["n"].tolist() == list(range(9))
        child.join()


def test_calls_out_of_order_are_errors_and_kept_views_stay_valid():
    ring = Ring(PAIR)
    writer = ring.writer(0)
    with writer.reserve() as slot:
        slot["x"][:] = 8
        with pytest.raises(RuntimeError, match="reserve"):
            writer.put(record(1))
    with ring.read() as kept, pytest.raises(RuntimeError, match="read"):
        ring.get()
    writer.finish()
    with pytest.raises(ValueError, match="finished"):
        writer.put(record(1))
    ring.close()
    ring.close()
    assert kept["x"].tolist() == [8, 8, 8]
    with pytest.raises(ValueError, match="closed"):
        ring.get()


def test_floats_are_rounded_and_infinity_stays_but_none_is_made():
    with Ring({"x": ((3,), "float32"), "y": ((), "float32")}) as ring:
        writer = ring.writer()
        for x, y in (([0.1, -3e38, 1e-60], 0.1), ([np.inf, np.nan, 2], -np.inf)):
            writer.put({"x": np.array(x), "y": y})
            np.testing.assert_equal(ring.get(), {"x": np.float32(x), "y": np.float32(y)})
        with pytest.raises(ValueError, match=r"'y' .* too large"):
            writer.put({"x": np.zeros(3), "y": 1e39})
        with pytest.raises(ValueError, match=r"'y' .* too large"), writer.reserve() as slot:
            slot["y"] = 1e39


def test_threads_that_contend_for_either_end_tear_lose_and_repeat_nothing():
    def produce(first):
        for n in range(first, first + 200):
            while True:
                with suppress(RuntimeError):
                    writer.put({"n": n, "x": np.full(5000, n)}, timeout=20)  # numpy frees the GIL for this cast
                    break
                time.sleep(0)

    def consume(size):
        seen = []
        with suppress(EOFError):
            while True:
                with suppress(RuntimeError):
                    batch = ring.get_batch(size, timeout=20) if size > 1 else ring.get(timeout=20)
                    assert (batch["n"] == batch["x"].T).all()
                    seen += np.ravel(batch["n"]).tolist()
                time.sleep(0)
        return seen

    with ThreadPoolExecutor(4) as threads, Ring({"n": ((), int), "x": ((5000,), "f4")}, slots=2) as ring:
        with ring.writer() as writer:
            consumed = threads.map(consume, (1, 3))
            list(threads.map(produce, (0, 200)))
        assert sorted(n for seen in consumed for n in seen) == list(range(400))


def refused(call):
    try:
        call()
    except TimeoutError:
        return False
    except RuntimeError as error:
        return "another thread" in str(error)


@pytest.mark.parametrize("wait", ["get", "get_batch", "read", "put", "reserve"])
def test_a_waiting_thread_keeps_others_out_and_close_wakes_it(wait):
    def insist():
        while refused(lambda: calls[wait](timeout=20)):
            pass

    with ThreadPoolExecutor() as threads, Ring(PAIR, slots=1) as ring:
        writer = ring.writer()
        calls = {
            "get": ring.get,
            "get_batch": lambda timeout: ring.get_batch(2, timeout=timeout),
            "read": lambda timeout: ring.read(timeout=timeout).__enter__(),
            "put": lambda timeout: writer.put(record(1), timeout=timeout),
            "reserve": lambda timeout: writer.reserve(timeout=timeout).__enter__(),
        }
        if wait in ("put", "reserve"):
            writer.put(record(0))
        waiter = threads.submit(insist)
        wait_until(lambda: refused(lambda: calls[wait](timeout=0)), 10)
        ring.close()
        with pytest.raises(ValueError, match="closed"):
            waiter.result(5)
