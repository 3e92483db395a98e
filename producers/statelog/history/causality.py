"""Questions about the order of records across agents."""

from statelog.http import Http


class CausalityMethods:
    _http: Http
