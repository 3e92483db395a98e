"""Comparing two runs."""

from dataclasses import dataclass

from statelog.http import Http
from statelog_schemas.api import comparing as api
from statelog_schemas.api.conversation import StepChange
from statelog_schemas.api.request import given


@dataclass(frozen=True, kw_only=True)
class RunComparison:
    """Two runs, a and b. In a change, `old` is a's value and `new` is b's, both as text."""

    # The first version of each at which their calls differ. A run that ended first gives its last version.
    parted_at: tuple[int, int] | None
    reason: api.PartingReason | None
    summary: str
    # All calls, lined up, and the row at which the runs parted.
    rows: list[api.ComparedRow]
    parted_row: api.ComparedRow | None
    # How the states differed at `parted_at`, and at the end: the first 100 changes of each.
    changes: list[StepChange]
    end_changes: list[StepChange]
    a: api.ComparedSide
    b: api.ComparedSide


class ComparingMethods:
    _http: Http

    def compare(
        self,
        a: str,
        b: str,
        *,
        run_a: str | int | None = None,
        run_b: str | int | None = None,
        tools_only: bool = False,
        exact: bool = False,
        text_max: int | None = None,
    ) -> RunComparison:
        """Line up the calls of two agents, or of one run of each, ignoring ids and times.

        A run is its id, its number (1 is the first, and -1 the latest), or versions as in "10..40".
        `tools_only` leaves out what models and users said. With `exact`, ids and times inside values count.
        """
        runs = {name: str(run) for name, run in given(run_a=run_a, run_b=run_b).items()}
        options = given(tools_only=tools_only, exact=exact, text_max=text_max, **runs)
        found = self._http.ask(
            api.GetCompare(agents=[a, b], offset=0, limit=2 * api.COMPARED_CALLS_MAX, **options)
        )
        parting, versions = found["parting"], found["parted_at"]
        return RunComparison(
            parted_at=(versions[0], versions[1]) if versions else None,
            reason=parting["reason"] if parting else None,
            summary=found["summary"],
            rows=found["rows"],
            parted_row=found["rows"][parting["row"]] if parting else None,
            changes=parting["state"]["changes"] if parting else [],
            end_changes=found["end_state"]["changes"],
            a=found["a"],
            b=found["b"],
        )
