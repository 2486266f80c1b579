from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from afield.data.loading.sampling import Sampler


def pools(*sizes):
    return [np.arange(size) + 1000 * source for source, size in enumerate(sizes)]


@given(
    st.lists(st.integers(1, 20), min_size=1, max_size=12),
    st.sampled_from(["balanced", "replacement"]),
    st.integers(1, 9),
    st.integers(0, 500),
)
def test_a_step_has_a_full_batch_of_each_of_its_sources(sizes, sampling, batch_size, step):
    sampler = Sampler(pools(*sizes), sampling, batch_size, 4, seed=0)
    drawn = sampler.draw(step)
    assert len(drawn) == min(len(sizes), 4)
    for source, images in drawn.items():
        assert len(images) == batch_size and set(images) <= set(sampler.pools[source])


@pytest.mark.parametrize("sampling", ["balanced", "pooled"])
def test_passes_use_every_image_equally_and_any_step_can_come_first(sampling):
    sampler = Sampler(pools(10, 10), sampling, 4, 8, seed=0)
    steps = [np.concatenate(list(sampler.draw(s).values())) for s in range(sampler.steps_for(2))]
    assert Counter(np.concatenate(steps).tolist()) == dict.fromkeys(np.hstack(sampler.pools), 2)
    fresh = Sampler(pools(10, 10), sampling, 4, 8, seed=0)
    assert np.array_equal(np.concatenate(list(fresh.draw(3).values())), steps[3])


def test_a_hundred_sources_take_turns():
    sampler = Sampler(pools(*[5] * 100), "balanced", 2, 10, seed=0)
    turns = Counter(source for step in range(30) for source in sampler.draw(step))
    assert turns == dict.fromkeys(range(100), 3)


def test_rare_classes_are_drawn_as_often_but_no_image_over_ten_times():
    labels = np.repeat([0, 1, 2], [60, 20, 2])
    sampler = Sampler([np.arange(82)], "balanced", 14, 8, 0, labels)
    drawn = np.concatenate([sampler.draw(step)[0] for step in range(10)])
    assert np.bincount(labels[drawn]).tolist() == [60, 60, 20]
    assert sampler.steps_for(7) == 41  # An epoch is still as many images as there are.
