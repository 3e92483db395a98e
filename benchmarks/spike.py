"""Scores SpikeDetector and RateDetector on series of the Numenta Anomaly Benchmark, and on Poisson traffic.

Usage: python -m benchmarks.spike [FOLDER], where FOLDER holds NAB's windows.json and data/, and
perhaps more/ with further series in the same layout.
"""

import csv
import itertools
import json
import math
import statistics
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy

from benchmarks.rate_traffic import DAY, SHAPES, rule_alerts, traffic
from statelog_processors import RateDetector, SpikeDetector
from statelog_processors.rules.kinds.spikes import INTERVAL_US
from tests.support.shared import data

FALSE_ALERT_COST = 0.11
GRID = {
    "HALF_LIFE": (2000, 4000, 8000),
    "MARGIN": (1.05, 1.15, 1.3),
    "RISE_MAX": (1.5, 2.0, 3.0),
    "SMOOTHING_SPAN": (4, 6, 8),
}
POISSON_RATES = (0.2, 0.5, 1, 2, 5, 20, 100, 1000)


@dataclass(frozen=True)
class Series:
    name: str
    times: list[str]
    values: list[float]
    windows: list[tuple[int, int]]


def load_series(folder: Path) -> list[Series]:
    everything = []
    for name, windows in json.loads((folder / "windows.json").read_text()).items():
        with (folder / "data" / name).open(newline="") as file:
            rows = list(csv.DictReader(file))
        times = [row["timestamp"] for row in rows]
        spans = [(times.index(start[:19]), times.index(end[:19])) for start, end in windows]
        everything.append(Series(name, times, [float(row["value"]) for row in rows], spans))
    return everything


def sigmoid(position: float) -> float:
    return -1.0 if position > 3 else 2 / (1 + math.exp(5 * position)) - 1


def points(series: Series, detections: list[int]) -> float:
    """NAB's standard profile: up to 1 for an early detection, -1 for a miss, up to -0.11 for a false one."""
    warm_up = min(math.floor(0.15 * len(series.values)), 750)
    detections = [row for row in detections if row >= warm_up]
    total = 0.0
    for left, right in series.windows:
        inside = [row for row in detections if left <= row <= right]
        total += sigmoid(-(right - min(inside) + 1) / (right - left + 1)) / sigmoid(-1) if inside else -1
    for row in detections:
        begun = [window for window in series.windows if window[0] <= row]
        if not begun:
            total -= FALSE_ALERT_COST
        elif row > begun[-1][1]:
            left, right = begun[-1]
            total += FALSE_ALERT_COST * sigmoid((row - right) / (right - left))
    return total


def score(everything: list[Series], earned: list[float]) -> float:
    windows = sum(len(series.windows) for series in everything)
    return 100 * (sum(earned) + windows) / (2 * windows)


def alert_rows(detector: SpikeDetector | RateDetector, counts: Sequence[float]) -> list[int]:
    return [row for row, count in enumerate(counts) if detector.observe(count)]


def published_scores(folder: Path, everything: list[Series]) -> dict[str, float]:
    scores = {}
    for name, detections in json.loads((folder / "baseline_detections.json").read_text()).items():
        earned = []
        for series in everything:
            times = set(detections.get(series.name, []))
            earned.append(points(series, [row for row, when in enumerate(series.times) if when in times]))
        scores[name] = score(everything, earned)
    return scores


def report_nab(folder: Path) -> None:
    everything = load_series(folder)

    def earned_by(detector: type[SpikeDetector]) -> list[float]:
        return [points(series, alert_rows(detector(), series.values)) for series in everything]

    settings = [dict(zip(GRID, values, strict=True)) for values in itertools.product(*GRID.values())]
    grid = [earned_by(type("Candidate", (SpikeDetector,), setting)) for setting in settings]
    # Each series is scored with the setting that does best on all the others.
    unseen = [max(grid, key=lambda row: sum(row) - row[out])[out] for out in range(len(everything))]
    scores = [score(everything, row) for row in grid]

    defaults = score(everything, earned_by(SpikeDetector))
    spread = f"{min(scores):.1f} to {max(scores):.1f}"
    print(f"NAB, standard profile, {len(everything)} series. The design was chosen with all of them in view.")
    print(f"  {defaults:5.1f}  SpikeDetector with its defaults")
    print(
        f"  {score(everything, unseen):5.1f}  SpikeDetector, each series left out of the choice of settings"
    )
    print(f"  {statistics.median(scores):5.1f}  the median of those {len(grid)} settings ({spread})")
    for name, published in published_scores(folder, everything).items():
        print(f"  {published:5.1f}  {name}, from its published detections")


def report_poisson(trials: int = 2000, long_run: int = 200_000) -> None:
    random = numpy.random.default_rng(1)
    print("Poisson: 20-fold bursts caught in 2 buckets after 30, and false alerts per 10,000 buckets")
    print("     rate  caught  false, long-lived  false, buckets 31 to 130")
    for rate in POISSON_RATES:
        caught = young = 0
        for _ in range(trials):
            history = random.poisson(rate, SpikeDetector.WARM_UP).tolist()
            caught += bool(alert_rows(SpikeDetector(), history + random.poisson(20 * rate, 2).tolist()))
            young += len(alert_rows(SpikeDetector(), history + random.poisson(rate, 100).tolist()))
        old = len(alert_rows(SpikeDetector(), random.poisson(rate, long_run).tolist()))
        print(f"  {rate:7} {caught / trials:7.1%} {old / long_run * 1e4:18.2f} {young / trials * 100:25.2f}")
    counts = random.poisson(5, long_run).tolist()
    started = time.process_time()
    alert_rows(SpikeDetector(), counts)
    print(f"observe() takes {(time.process_time() - started) / long_run * 1e6:.1f} µs of CPU")


def halves(everything: list[Series]) -> tuple[list[Series], list[Series]]:
    """The series that RateDetector was designed on, and those held out: every other one, by name."""
    by_name = sorted(everything, key=lambda series: series.name)
    return by_name[0::2], by_name[1::2]


def report_halves(folder: Path) -> None:
    everything = load_series(folder)
    print(f"NAB, standard profile, {folder.name}/")
    print("              series  windows  RateDetector  SpikeDetector")
    parts = zip(("design", "held out", "all"), (*halves(everything), everything), strict=True)
    for name, part in parts:
        rate, spike = (
            score(part, [points(series, alert_rows(detector(), series.values)) for series in part])
            for detector in (RateDetector, SpikeDetector)
        )
        windows = sum(len(series.windows) for series in part)
        print(f"  {name:10} {len(part):7} {windows:8} {rate:13.1f} {spike:14.1f}")


def report_false_alerts(types: int = 10, days: int = 38, learning_days: int = 8) -> None:
    random = numpy.random.default_rng(1)
    print(
        f"Alerts on healthy traffic, in all of {types} types: on day 1, to day {learning_days}, to day {days}"
    )
    print("  shape           rate  the default rule      RateDetector")
    edges = [0, DAY, learning_days * DAY, days * DAY]
    for shape, rate in itertools.product([*SHAPES, "sporadic"], (0.5, 5, 50, 5000)):
        by_rule: list[int] = []
        by_detector: list[int] = []
        for _ in range(types):
            counts = traffic(shape, rate, days, random)
            by_rule += [alert.started_us // INTERVAL_US for alert in rule_alerts(counts)]
            by_detector += alert_rows(RateDetector(), counts)
        cells = (f"{n:6}" for rows in (by_rule, by_detector) for n in numpy.histogram(rows, edges)[0])
        print(f"  {shape:13} {rate:6}{''.join(cells)}")


def report_changes(trials: int = 50) -> None:
    random = numpy.random.default_rng(1)
    print("A steady rate changes after a day: how often the default rule alerts in 2 h, and the median delay")
    for rate in (1, 3, 10, 50, 5000):
        cells = []
        for factor in (0, 0.05, 0.3, 3, 20):
            delays = []
            for _ in range(trials):
                counts = random.poisson(rate, DAY).tolist() + random.poisson(rate * factor, 24).tolist()
                starts = (alert.started_us // INTERVAL_US - DAY for alert in rule_alerts(counts))
                # An interval is judged a minute after its end.
                delays += [5 * start + 6 for start in starts if start >= 0][:1]
            delay = f"{statistics.median_low(delays):3} min" if delays else " " * 7
            cells.append(f"x{factor}: {len(delays) / trials:4.0%} {delay}")
        print(f"  {rate:5}  {'   '.join(cells)}")
    counts, detector = random.poisson(50, 30 * DAY).tolist(), RateDetector()
    started = time.process_time()
    alert_rows(detector, counts)
    cpu_us = (time.process_time() - started) / len(counts) * 1e6
    saved = len(json.dumps(detector.dump(), separators=(",", ":")))
    print(f"RateDetector.observe() takes {cpu_us:.0f} µs of CPU, and its memory is {saved:,} bytes of JSON")


if __name__ == "__main__":
    nab = Path(sys.argv[1]) if len(sys.argv) > 1 else data("nab")
    if (nab / "windows.json").exists():
        report_nab(nab)
        for each in (nab, nab / "more"):
            if (each / "windows.json").exists():
                report_halves(each)
    else:
        print(f"NAB is skipped: {nab} holds no windows.json")
    report_poisson()
    report_false_alerts()
    report_changes()
