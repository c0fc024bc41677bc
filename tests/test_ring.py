import multiprocessing
import os
import signal
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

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
