"""The tools. Each asks the server's read routes, so the token's limits and the access log apply as ever.

A model reads the docstrings and descriptions here, to choose a tool and its arguments.
"""

import json
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import Field

from statelog import History
from statelog_schemas.api import causality, comparing, conversation, fleet, reading, search
from statelog_schemas.api.request import given
from statelog_schemas.errors import NotFound
from statelog_schemas.messages.alerts import AlertStatus
from statelog_server.assistant import briefs
from statelog_server.assistant.answers import filled

AgentId = Annotated[str, Field(description="An agent's id.")]
AtVersion = Annotated[int | None, Field(ge=0, description="By default the latest.")]
Path = Annotated[str, Field(description="A JSON Pointer, such as /status or /messages/3/content.")]
Time = Annotated[str | None, Field(description='ISO 8601, or as in "2h ago".')]
Limit = Annotated[int, Field(ge=1, le=50)]
Offset = Annotated[int, Field(ge=0, description="How many to skip, for the next page.")]
Run = Annotated[str | int | None, Field(description=f"{comparing.RUN_TEXT} By default, all of the agent.")]

SQL_ROWS_MAX = 50


class Tools:
    def __init__(self, history: History) -> None:
        self._history = history

    def all(self) -> list[Callable[..., Any]]:
        return [
            self.alerts, self.agents, self.search, self.conversation, self.log, self.state, self.blame,
            self.why, self.compare, self.sql, self.schema,
        ]  # fmt: skip

    def alerts(
        self,
        agent_id: str | None = None,
        rule: str | None = None,
        status: AlertStatus | None = None,
        since: Time = None,
        limit: Limit = 15,
        offset: Offset = 0,
    ) -> Any:
        """List alerts, the latest first. Each names the agent and the version at which a rule was broken."""
        filters = given(agent=agent_id, rule=rule, status=status, since=since)
        found = self._history.ask(fleet.GetAlerts(**filters, limit=limit, offset=offset))
        return {"total": found["total"], "alerts": [briefs.alert(each) for each in found["alerts"]]}

    def agents(
        self,
        name: Annotated[str, Field(description="Looked for in ids, types and tags.")] = "",
        limit: Limit = 20,
        offset: Offset = 0,
    ) -> Any:
        """List agents, the latest to write first."""
        found = self._history.ask(fleet.GetAgents(search=name, limit=limit, offset=offset))
        return {"total": found["total"], "agents": [briefs.agent(each) for each in found["agents"]]}

    def search(
        self,
        text: Annotated[str, Field(description="Plain text, found in any case and also inside a word.")],
        agent_id: str | None = None,
        agent_type: str | None = None,
        since: Time = None,
        until: Time = None,
        limit: Limit = 15,
        cursor: Annotated[str | None, Field(description="An earlier answer's, for the next page.")] = None,
    ) -> Any:
        """Find where any agent wrote a text into its state, removed it, or had it in a call."""
        filters = given(agent=agent_id, agent_type=agent_type, since=since, until=until, cursor=cursor)
        found = self._history.ask(search.PostSearch(text=text, limit=limit, **filters))
        return {"hits": [briefs.hit(each) for each in found["hits"]]} | filled(cursor=found["next"])

    def conversation(
        self,
        agent_id: AgentId,
        until_version: AtVersion = None,
        limit: Limit = 15,
        text_characters: Annotated[int, Field(ge=20, le=8000, description="Longer texts are cut.")] = 400,
    ) -> Any:
        """An agent's steps up to a version, oldest first: messages, tool calls, results, errors and cost."""
        window = given(last=until_version, limit=limit, text_max=text_characters)
        found = self._history.ask(conversation.GetConversation(agent=agent_id, **window))
        earlier = found["first"] - 1 if found["first"] > found["earliest"] else None
        steps = [briefs.step(each) for each in found["steps"]]
        return filled(latest_version=found["latest"], earlier_until_version=earlier, steps=steps)

    def log(self, agent_id: AgentId, until_version: AtVersion = None, limit: Limit = 10) -> Any:
        """An agent's records up to a version, oldest first: what each changed, and its cause."""
        found = self._history.ask(reading.GetLog(agent=agent_id, limit=limit, **given(last=until_version)))
        records = [briefs.record(each) for each in found["records"]]
        return filled(earlier_until_version=found["next"], records=records)

    def state(
        self,
        agent_id: AgentId,
        version: AtVersion = None,
        path: Path = "",
        offset: Annotated[int, Field(ge=0, description="Where to begin in a long text or list.")] = 0,
    ) -> Any:
        """What an agent held at a version: its whole state, or the value at a path."""
        found = self._history.ask(reading.GetState(agent=agent_id, version=version, path=path))
        value = found["state"][offset:] if isinstance(found["state"], str | list) else found["state"]
        return {"version": found["version"], "time": found["time"], "value": value}

    def blame(self, agent_id: AgentId, path: Path, version: AtVersion = None, limit: Limit = 10) -> Any:
        """The latest changes to one field up to a version, oldest first, each with its cause."""
        found = self._history.ask(reading.GetBlame(agent=agent_id, path=path, version=version, limit=limit))
        changes = [briefs.change(each) for each in reversed(found["changes"])]
        return filled(earlier=found["next"]) | {"changes": changes}

    def why(self, agent_id: AgentId, version: Annotated[int, Field(ge=0)], limit: Limit = 25) -> Any:
        """The calls and messages that led to a record, across agents, back to the inputs that began it."""
        return briefs.trail(self._history.ask(causality.GetWhy(agent=agent_id, version=version, limit=limit)))

    def compare(
        self,
        a: AgentId,
        b: Annotated[str, Field(description="Another agent's id, or the same to compare two of its runs.")],
        run_a: Run = None,
        run_b: Run = None,
        tools_only: Annotated[bool, Field(description="Leave out what models and users said.")] = False,
        offset: Annotated[
            int | None, Field(ge=0, description="By default, rows begin at the parting.")
        ] = None,
    ) -> Any:
        """Line up the calls of two runs, such as a good and a bad one, ignoring ids and times.

        Gives the versions at which they parted, the calls around there, and how their states then differed.
        """
        runs = {name: str(run) for name, run in given(run_a=run_a, run_b=run_b).items()}
        options = given(tools_only=tools_only, offset=offset, limit=8, text_max=300, **runs)
        return briefs.comparison(self._history.ask(comparing.GetCompare(agents=[a, b], **options)))

    def sql(
        self,
        query: Annotated[str, Field(description="One ClickHouse SELECT. `schema` lists the views.")],
        parameters: Annotated[dict[str, Any] | None, Field(description="For each {name:Type}.")] = None,
    ) -> Any:
        """Count or find things across the fleet. Only the first 50 rows come back."""
        found = json.loads(self._history.sql_bytes(query, "json", parameters))
        names = [column["name"] for column in found["meta"]]
        return {"total_rows": found["rows"], "columns": names, "rows": found["data"][:SQL_ROWS_MAX]}

    def schema(self, view: str | None = None) -> Any:
        """The views that `sql` can read. Name one to get its columns."""
        views = {each["name"]: each for each in self._history.schema()}
        if view is None:
            return {name: each["comment"] for name, each in views.items()}
        if view not in views:
            raise NotFound(f"There is no view {view!r}. There are: {', '.join(views)}.")
        parts = {"parameters": views[view]["parameters"], "columns": views[view]["columns"]}
        return filled(**{key: {each["name"]: each["type"] for each in part} for key, part in parts.items()})
