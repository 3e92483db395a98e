"""The fold and the rules, which do no I/O, and the two shells that run them: `local` and `worker`."""

from statelog_processors.rules.rate_detector import RateDetector
from statelog_processors.rules.spike_detector import SpikeDetector

__all__ = ["RateDetector", "SpikeDetector"]
