import json
import math

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.rate_traffic import DAY, SHAPES
from benchmarks.spike import alert_rows, load_series, points, score
from statelog_processors import RateDetector
from statelog_processors.rules.daily_peaks import SLOTS_PER_DAY, DailyPeaks, habit
from statelog_schemas.errors import InvalidInput
from tests.support.shared import data


def poisson(rates):
    return numpy.random.default_rng(7).poisson(rates).tolist()


def after(counts, **options):
    detector = RateDetector(**options)
    alert_rows(detector, counts)
    return detector


@pytest.mark.parametrize("rate", [20, 5000])
@pytest.mark.parametrize(("factor", "buckets"), [(20, 1), (0, 2), (0.02, 50), (2, 900), (0.4, 900)])
def test_a_spike_a_drop_or_a_lasting_shift_is_one_prompt_alert(rate, factor, buckets):
    counts = poisson([rate] * 300 + [rate * factor] * buckets + [rate] * 20 * (buckets < 100))
    [row] = alert_rows(RateDetector(), counts)
    assert 300 <= row < 306


def test_a_shift_that_is_too_small_for_one_bucket_shows_in_an_average():
    detector = after(poisson([100] * 500))
    assert any(detector.observe(118) for _ in range(30))
    assert (detector.finding.rose, detector.finding.span) == (True, 16)


@pytest.mark.parametrize("count", [0, 7, 0.1, 1e300])
def test_a_constant_series_never_alerts(count):
    assert alert_rows(RateDetector(), [count] * 1500) == []


def test_a_huge_burst_hides_neither_a_smaller_one_nor_a_drop():
    counts = [50] * 100 + [500_000] + [50] * 200 + [1000] + [50] * 200 + [0]
    assert alert_rows(RateDetector(), counts) == [100, 301, 502]


@pytest.mark.parametrize("per_day", [24, DAY, 1440])
def test_a_nightly_job_is_news_twice_and_again_when_it_grows(per_day):
    day = [30] * per_day
    day[per_day // 8] = 2000
    counts = [30] * per_day * 2 + day * 5 + [5 * each if each > 30 else each for each in day]
    days = [row // per_day for row in alert_rows(RateDetector(per_day), poisson(counts))]
    # With hourly buckets, the second night is so near that it belongs to the first alert.
    assert days == ([2, 7] if per_day == 24 else [2, 3, 7])


def test_a_count_that_is_usual_at_noon_is_unusual_at_night():
    rates = [1000 * SHAPES["daily wave"](at) for at in range(6 * DAY)]
    night = 5 * DAY + 3 * DAY // 4
    rates[night : night + 12] = [1500] * 12
    [row] = [row for row in alert_rows(RateDetector(), poisson(rates)) if row > DAY]
    assert night <= row < night + 6


def test_skipped_buckets_keep_the_time_of_day():
    day = [30] * 100 + [2000] + [30] * (DAY - 101)
    detector = after(day * 3)
    detector.skip(DAY + 90)
    assert alert_rows(detector, day[90:]) == []
    detector.skip(150)
    assert detector.observe(2000)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    st.lists(st.integers(0, 10) | st.integers(0, 10**6) | st.floats(0, 1e308), max_size=150),
    st.integers(0, 150),
)
def test_a_loaded_detector_goes_on_as_the_dumped_one(counts, cut):
    counts = [3] * 20 + counts
    detector = after(counts[:cut], buckets_per_day=12)
    loaded = RateDetector.load(json.loads(json.dumps(detector.dump(), allow_nan=False)))
    assert alert_rows(loaded, counts[cut:]) == alert_rows(detector, counts[cut:])
    assert loaded == detector


def test_its_memory_stops_growing_after_a_week():
    counts = poisson([50] * 20 * DAY)
    sizes = [len(json.dumps(after(counts[: days * DAY]).dump())) for days in (8, 20)]
    assert sizes[1] < 1.02 * sizes[0] < 8000


@pytest.mark.parametrize("count", [-1, math.nan, math.inf])
def test_an_impossible_count_is_refused_and_changes_nothing(count):
    detector = after([3] * 40)
    with pytest.raises(InvalidInput, match="finite number"):
        detector.observe(count)
    assert detector == after([3] * 40)


def test_impossible_arguments_are_refused():
    with pytest.raises(InvalidInput, match="buckets_per_day"):
        RateDetector(0)
    with pytest.raises(InvalidInput, match="at least 0"):
        RateDetector().skip(-1)


@pytest.mark.parametrize(
    ("peaks_by_days_ago", "usual"), [({1: 9}, None), ({1: 9, 4: 5}, 5), ({7: 9}, 9), ({8: 9, 9: 9}, None)]
)
def test_a_habit_takes_two_days_of_the_last_week_or_the_same_weekday(peaks_by_days_ago, usual):
    peaks, now = DailyPeaks(), 1000
    for days_ago in sorted(peaks_by_days_ago, reverse=True):
        peaks.note(now - days_ago * SLOTS_PER_DAY + 1, peaks_by_days_ago[days_ago])
    assert habit(peaks.by_day(now)) == usual


@pytest.mark.parametrize(("folder", "aim"), [(".", 75), ("more", 60)])
def test_one_setting_keeps_its_scores_on_real_series(folder, aim):
    everything = load_series(data("nab") / folder)
    earned = [points(each, alert_rows(RateDetector(), each.values)) for each in everything]
    assert score(everything, earned) > aim
