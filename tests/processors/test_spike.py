import math
import random

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.spike import alert_rows, load_series, points, published_scores, score
from statelog_processors.rules.spike_detector import SpikeDetector
from statelog_schemas.errors import InvalidInput
from tests.support.shared import data

RATES = [1, 5, 50, 1000]
series = st.lists(st.integers(0, 10) | st.integers(0, 100_000), max_size=120).flatmap(
    lambda tail: st.sampled_from([tail, [3] * 30 + tail, [3] * 250 + tail])
)


def after(counts):
    detector = SpikeDetector()
    alert_rows(detector, counts)
    return detector


@pytest.mark.parametrize("rate", RATES)
def test_a_20_fold_burst_is_caught_within_two_buckets_after_30(rate):
    poisson = numpy.random.default_rng(7).poisson
    for _ in range(200):
        counts = poisson(rate, 30).tolist() + poisson(20 * rate, 2).tolist()
        assert alert_rows(SpikeDetector(), counts) in ([30], [31])


@pytest.mark.parametrize("rate", [0.05, *RATES])
@pytest.mark.parametrize("lifetime", [100, 50_000])
def test_steady_traffic_raises_under_one_alert_in_10_000_buckets(rate, lifetime):
    lives = numpy.random.default_rng(7).poisson(rate, (50_000 // lifetime, lifetime)).tolist()
    assert sum(len(alert_rows(SpikeDetector(), counts)) for counts in lives) < 5


def test_nothing_fires_during_warm_up():
    assert after([1] * 29).threshold == math.inf
    assert alert_rows(SpikeDetector(), [1] * 29 + [1000]) == []


def test_a_lasting_rise_is_one_alert_and_then_the_new_normal():
    assert alert_rows(SpikeDetector(), [5] * 50 + [500] * 300 + [5000]) == [50, 350]


def test_a_huge_burst_does_not_hide_a_later_smaller_one():
    assert alert_rows(SpikeDetector(), [50] * 300 + [50_000] + [50] * 400 + [1000]) == [300, 701]


def test_a_lower_rise_that_lasts_is_caught_below_the_single_bucket_record():
    habit = ([2] * 19 + [100]) * 10
    assert len(alert_rows(SpikeDetector(), habit + [80] * 4)) == 1


def test_habitual_bursts_stay_quiet():
    sizes = random.Random(3)
    counts = [0 if bucket % 10 else sizes.randint(90, 100) for bucket in range(5000)]
    assert alert_rows(SpikeDetector(), counts) == []


@given(series, st.integers(0, 200))
def test_the_threshold_foretells_observe(counts, count):
    detector = after(counts)
    assert (count > detector.threshold) == detector.observe(count)


@given(series, st.integers(0, 600))
def test_empty_buckets_at_once_equal_those_taken_one_by_one(counts, gap):
    detector = after(counts)
    detector.observe_empty(gap)
    assert detector.dump() == pytest.approx(after(counts + [0] * gap).dump())


def test_any_gap_is_taken_and_a_burst_after_it_is_caught():
    detector = after([3] * 40 + [10**9])
    detector.observe_empty(10**15)
    assert detector.buckets == 41 + 10**15
    assert not detector.observe(1)
    assert detector.observe(100)


@given(series)
def test_a_loaded_detector_equals_the_dumped_one(counts):
    detector = after(counts)
    assert SpikeDetector.load(detector.dump()) == detector


@pytest.mark.parametrize("count", [-1, math.nan, math.inf])
def test_an_impossible_count_is_refused_and_changes_nothing(count):
    detector = after([3] * 40)
    with pytest.raises(InvalidInput, match="finite number"):
        detector.observe(count)
    assert detector == after([3] * 40)


def test_the_scoring_reproduces_a_published_score_and_the_defaults_keep_theirs():
    everything = load_series(data("nab"))
    assert published_scores(data("nab"), everything)["ARTime"] == pytest.approx(81.4, abs=0.05)
    assert (
        score(everything, [points(each, alert_rows(SpikeDetector(), each.values)) for each in everything])
        > 75
    )
