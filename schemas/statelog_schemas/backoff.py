"""How long to wait before trying again."""


class Backoff:
    """Pauses that double with each failure in a row, from `first_seconds` up to `seconds_max`."""

    def __init__(self, first_seconds: float, seconds_max: float) -> None:
        self._first_seconds, self._seconds_max = first_seconds, seconds_max
        self._seconds = 0.0

    def after_failure(self) -> float:
        """The seconds to wait now."""
        self._seconds = min(max(2 * self._seconds, self._first_seconds), self._seconds_max)
        return self._seconds

    def reset(self) -> None:
        """Call after a success, so that the next failure gets the first pause again."""
        self._seconds = 0.0
