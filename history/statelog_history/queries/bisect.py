"""The first version at which a CEL expression holds."""

from statelog_history.reader import Reader
from statelog_processors.core.rule import RuleTimedOut
from statelog_processors.rules.cel.expression import Expression
from statelog_processors.rules.limited.runner import TIME_LIMIT_SECONDS
from statelog_schemas.errors import InvalidInput, LimitExceeded
from statelog_schemas.record import Record
from statelog_schemas.record.chain import Head


def bisect(
    reader: Reader, agent_id: str, expression: str, first: int | None = None, last: int | None = None
) -> Record | None:
    """The record that first makes an expression true, which is written as for an `invariant` rule.

    Every version is tried in order, since halving the range would miss what comes and goes. Where
    the expression cannot be evaluated, as before a key exists, it does not hold. If that is so at
    every version, the expression is at fault, and its error is raised. Raises LimitExceeded if
    one version takes longer than the default time limit of a rule.
    """
    try:
        condition = Expression(expression)
    except (InvalidInput, RuleTimedOut) as error:
        raise InvalidInput(f"The expression is refused: {error}") from None
    span = reader.span(agent_id)
    first, last = span.first if first is None else first, span.last if last is None else last
    if first > last:
        raise InvalidInput(f"There are no versions from {first} to {last}.")
    before: Head | None = None
    failure: Exception | None = None
    evaluated = False
    for record, head in reader.walk(agent_id, first - 1 if first > span.first else first, last):
        previous, before = before, head
        if record.version < first:
            continue
        try:
            for cause in condition.causes(record):
                if holds := condition.holds(record, head, previous, TIME_LIMIT_SECONDS, cause):
                    return record
        except RuleTimedOut as error:
            raise LimitExceeded(
                f"The expression is too slow at version {record.version}: {error}. Nest fewer loops."
            ) from None
        except InvalidInput as error:
            failure = error
            continue
        evaluated |= holds is not None
    if failure and not evaluated:
        raise InvalidInput(f"The expression cannot be evaluated at any version: {failure}")
    return None
