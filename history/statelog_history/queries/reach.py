"""Following clocks from agent to agent: all that a record has seen, and all that has seen it.

One clock usually has the whole answer. But a large clock is passed on by reference (see record/clocks.py),
so each search repeats until it finds nothing new.
"""

from collections.abc import Mapping

from statelog_history.queries import bulk
from statelog_history.reader import Reader
from statelog_schemas.record import Ref


def seen_by(reader: Reader, point: Ref, wanted: Ref | None = None) -> dict[str, int]:
    """For each agent, its latest version that a record has seen. Stops once that includes `wanted`."""
    news = dict(reader.head(*point).clock)
    seen = {**news, point.agent_id: point.version}
    while news and not (wanted and seen.get(wanted.agent_id, -1) >= wanted.version):
        # After a retention cut, what an agent had seen before is left only in its anchors.
        [[found]] = reader.engine.rows(
            f"""SELECT maxMap(mapUpdate(clock, anchor_clock)) FROM main_line
            WHERE agent_id IN {bulk.AGENTS} AND version <= {bulk.version_of("versions")}""",
            bulk.packed(agents=list(news), versions=list(news.values())),
        )
        news = {name: version for name, version in found.items() if version > seen.get(name, -1)}
        seen |= news
    return seen


def first_to_see(reader: Reader, starts: Mapping[str, int]) -> dict[str, int]:
    """For each agent that has seen any of these versions or a later one, its first version that did.

    The agents of `starts` come first, and the others in the order in which they were reached.
    """
    reached, news, times = dict(starts), dict(starts), dict.fromkeys(starts, -1)
    while news:
        rows = reader.engine.rows(
            f"""SELECT agent_id, min(version), toUnixTimestamp64Micro(min(time)) FROM main_line
            WHERE arrayExists(
                (name, seen) -> name IN {bulk.AGENTS} AND
                    seen >= {bulk.version_of("versions", "name", otherwise="seen")},
                mapKeys(clock), mapValues(clock))
            GROUP BY agent_id""",
            bulk.packed(agents=list(news), versions=list(news.values())),
        )
        earlier = [row for row in rows if row[0] not in reached or row[1] < reached[row[0]]]
        news = {name: version for name, version, _ in earlier}
        times |= {name: time_us for name, _, time_us in earlier if name not in starts}
        reached |= news
    return {name: reached[name] for name in sorted(reached, key=lambda name: (times[name], name))}
