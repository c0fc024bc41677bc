"""Driving a `Collector` as the trainer does, with actions for every slot."""

from contextlib import suppress

import numpy as np

from asyncrl.sampler.pool import Replaced


def one_rollout(collector, act):
    """`act(obs, columns, first, acting, t)` returns the actions' leaves. A replaced worker starts the rollout again."""
    pool = collector.pool
    obs = [np.empty((collector.length, pool.size, *x.shape[1:]), x.dtype) for x in pool.obs]
    while True:
        if pool.needs_reset:
            collector.resume()
        with suppress(Replaced):
            collector.begin()
            for t in range(collector.length):
                for group in collector.groups:
                    actions = act(group.obs, group.columns, *collector.observe(t, group), t)
                    for kept, view in zip(obs, group.obs, strict=True):
                        kept[t, group.columns] = view
                    leaves = zip(actions, pool.action_space.leaves, strict=True)
                    collector.submit(group, [np.asarray(x, leaf.dtype) for x, leaf in leaves])
            return collector.finish(obs, None, {})


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(ours, dict):
        assert list(ours) == list(theirs)
        ours, theirs = list(ours.values()), list(theirs.values())
    if isinstance(ours, np.ndarray):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    if isinstance(ours, list | tuple) or getattr(ours, "dtype", None) == np.dtype(object):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        assert np.array_equal(ours, theirs), (ours, theirs)
