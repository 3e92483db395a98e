"""Two runs side by side."""

from statelog_schemas.api.comparing import CompareAnswer, GetCompare
from statelog_server.api import lanes
from statelog_server.api.context import ReaderDep, SelfLimitedServicesDep
from statelog_server.api.routing import Routes
from statelog_server.auth.callers import READ
from statelog_server.comparing.reading import compare

routes = Routes("reading")


@routes.add(READ, lanes.SCANS)
def get_compare(request: GetCompare, reader: ReaderDep, services: SelfLimitedServicesDep) -> CompareAnswer:
    """The calls of two runs lined up, where they parted, and how their states then differed.

    Ids, times and the order of calls that were made side by side do not count.
    """
    return compare(reader, request, services.settings.prices)
