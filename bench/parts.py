"""The core's parts, each against what one would write without it."""

import multiprocessing
import time
from functools import partial

import numpy as np

import asyncrl
from bench.harness import Meter, Table, meter

MILLION = 1_000_000


def records(kind: str, nbytes: int) -> Meter:
    context, record = multiprocessing.get_context("fork"), {"body": np.ones(nbytes, np.uint8)}
    channel = asyncrl.Ring({"body": ((nbytes,), "uint8")}, slots=64) if kind == "ring" else context.Queue(64)

    def produce() -> None:
        put = (channel.writer(0) if kind == "ring" else channel).put
        while True:
            put(record)

    context.Process(target=produce, daemon=True).start()
    return meter(channel.get)


def ring() -> None:
    for nbytes in (28_224, 32):
        trials = {"Ring": partial(records, "ring", nbytes), "multiprocessing.Queue": partial(records, "queue", nbytes)}
        Table(f"Single put and get of {nbytes:,} bytes: records/s", trials, 9).ratio("Ring", ["multiprocessing"], 5)


def rmsprop_updates(kind: str) -> Meter:
    grad = np.random.default_rng(0).standard_normal(MILLION, np.float32)
    if kind == "ours":
        optimizer = asyncrl.SharedRMSProp(asyncrl.SharedArrays({"w": grad}))
        return meter(lambda: optimizer.step({"w": grad}))
    import torch

    torch.set_num_threads(1)
    meters = []
    for pieces in (1, 16):  # smaller tensors stay in the cache between torch's passes
        params = [torch.nn.Parameter(part.clone()) for part in torch.from_numpy(grad).chunk(pieces)]
        for param in params:
            param.grad = param.detach().clone()
        meters += [meter(torch.optim.RMSprop(params, foreach=foreach).step) for foreach in (False, True)]
    return max(meters, key=lambda measure: sum(measure() for _ in range(4)))


def rmsprop() -> None:
    trials = {
        "SharedRMSProp": partial(rmsprop_updates, "ours"),
        "torch.optim.RMSprop": partial(rmsprop_updates, "torch"),
    }
    Table("RMSProp on 1M parameters, one thread: updates/s", trials).ratio("SharedRMSProp", ["torch"], 3)


def prioritised_batches(kind: str) -> Meter:
    """Both draw 512 of 1M rows, copy them out with importance weights, and write new priorities."""
    rng = np.random.default_rng(0)
    priorities = rng.uniform(0.1, 2, 512)
    if kind == "ours":
        memory = asyncrl.ReplayMemory(MILLION, obs=((4,), "float32"), streams=1000, alpha=0.6)
        obs, zeros = np.zeros((1000, 4), np.float32), np.zeros(1000, bool)
        for _ in range(1000):
            memory.add(obs, zeros, zeros, obs, zeros, zeros)
        return meter(lambda: memory.update_priorities(memory.sample(512)["index"], priorities))
    depth = MILLION.bit_length()
    tree = np.zeros(2 << depth)
    tree[1 << depth :][:MILLION] = 1
    for level in reversed(range(depth)):
        tree[1 << level : 2 << level] = tree[2 << level : 4 << level].reshape(-1, 2).sum(1)

    obs, columns = np.ones((MILLION + 1, 4), "f4"), [np.ones(MILLION, kind) for kind in ("i8", "f4", "f4")]

    def batch() -> list[np.ndarray]:
        mass, nodes = rng.random(512) * tree[1], np.ones(512, np.int64)
        for _ in range(depth):
            nodes <<= 1
            left = tree[nodes]
            right = mass >= left
            mass -= left * right
            nodes += right
        weights = (tree[nodes].min() / tree[nodes]) ** 0.4
        tree[nodes], rows = priorities**0.6, nodes - (1 << depth)
        for _ in range(depth):
            sums = tree[nodes] + tree[nodes ^ 1]
            nodes >>= 1
            tree[nodes] = sums
        return [weights, obs.take(rows + 1, 0), *(column.take(rows, 0) for column in (obs, *columns))]

    return meter(batch)


def replay() -> None:
    trials = {
        "ReplayMemory": partial(prioritised_batches, "ours"),
        "numpy sum tree": partial(prioritised_batches, "numpy"),
    }
    Table("Prioritised sample and update, 512 from 1M rows: batches/s", trials).ratio("ReplayMemory", ["numpy"], 5)


def pulls(kind: str) -> Meter:
    context, weights = multiprocessing.get_context("fork"), {f"w{n}": np.ones(MILLION // 8, "f4") for n in range(8)}
    channel = asyncrl.Store(weights) if kind == "store" else context.Queue(2)

    def write() -> None:
        while True:
            channel.publish(weights) if kind == "store" else channel.put(weights)

    context.Process(target=write, daemon=True).start()
    return meter(partial(channel.pull, out=weights) if kind == "store" else channel.get)


def store() -> None:
    trials = {"Store.pull": partial(pulls, "store"), "a pickled dict through a queue": partial(pulls, "queue")}
    Table("1M parameters from a busy writer: pulls/s", trials, 9).ratio("Store.pull", ["a pickled"], 5)


def meeting_microseconds(size: int) -> float:
    """Two learners add up `size` floats, as they do with each update's gradient."""
    import torch

    from asyncrl.devices.shared_peers import SharedPeers, meeting_place

    def work(rank: int) -> float:
        peers, tensor, count = SharedPeers(place, rank, 2e-3), torch.zeros(size), 10**8 // (size + 10**4)
        peers.meet()
        start = time.perf_counter()
        for _ in range(count):
            peers.sum(tensor)
        return (time.perf_counter() - start) / count

    torch.set_num_threads(1)
    with meeting_place(2) as place:
        other = multiprocessing.get_context("fork").Process(target=work, args=(1,))
        other.start()
        seconds = work(0)
        other.join()
    return 1e6 * seconds


def meeting() -> None:
    trials = {f"{size:,} floats": partial(meeting_microseconds, size) for size in (1, 40_000, 1_000_000)}
    Table("Two learners add up a tensor: microseconds", trials, 3)
