"""Scores SpikeDetector on nine series of the Numenta Anomaly Benchmark, and on Poisson traffic.

Usage: python -m benchmarks.spike [FOLDER], where FOLDER holds NAB's windows.json and data/.
"""

import csv
import itertools
import json
import math
import statistics
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy

from statelog_processors.rules.spike_detector import SpikeDetector
from tests.support.shared import SHARED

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


def alert_rows(detector: SpikeDetector, counts: list[float]) -> list[int]:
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


if __name__ == "__main__":
    nab = Path(sys.argv[1]) if len(sys.argv) > 1 else SHARED / "data" / "nab"
    if (nab / "windows.json").exists():
        report_nab(nab)
    else:
        print(f"NAB is skipped: {nab} holds no windows.json")
    report_poisson()
