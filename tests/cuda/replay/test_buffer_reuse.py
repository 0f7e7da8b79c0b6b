"""Temporaries share buffers without overlapping, and without raising the peak of memory."""

import numpy as np
import pytest

from vlnn.cuda.replay.buffer_reuse import with_buffer_reuse
from vlnn.cuda.replay.launch_list import Entry, LaunchList, RecordedLaunch

LENGTH = 60


def random_list(seed):
    """Entry k allocates region k. A region that is used until the end is a result."""
    rng = np.random.default_rng(seed)
    sizes = (16 * rng.choice([1, 7, 32, 64, 100, 4096], LENGTH)).tolist()
    spans = rng.choice([0, 1, 2, 5, 20, LENGTH], LENGTH, p=[0.2, 0.3, 0.2, 0.1, 0.15, 0.05])
    entries = []
    for k in range(LENGTH):
        live = [region for region in range(k + 1) if region + spans[region] >= k]
        launch = RecordedLaunch(None, None, [(region, region, 0) for region in live])
        frees = tuple(region for region in live if region + spans[region] == k)
        entries.append(Entry(launch, None, None, ((k, sizes[k]),), frees))
    return LaunchList(entries, LENGTH, None), sizes


def checked_peak(launches, sizes):
    """Also gives each region's only buffer, and the buffers that are left at the end."""
    held, peak, places = {}, 0, {}
    for entry in launches.entries:
        held |= dict(entry.allocations)
        peak, used = max(peak, sum(held.values())), entry.work.relocations
        for region, buffer, _ in used:
            assert places.setdefault(region, buffer) == buffer
            assert sizes[region] <= held[buffer]
        assert len({buffer for _, buffer, _ in used}) == len(used)
        for region in entry.frees:
            del held[region]
    return peak, places, held


@pytest.mark.parametrize("seed", range(50))
def test_random_lifetimes(seed):
    launches, sizes = random_list(seed)
    peak, _, results = checked_peak(launches, sizes)
    shared_peak, places, left = checked_peak(with_buffer_reuse(launches), sizes)
    assert shared_peak == peak
    assert left == results
    assert all(places[region] == region for region in results)
    assert len(set(places.values())) < 0.75 * LENGTH
