"""Reading an agent as a conversation."""

from dataclasses import replace

from statelog.http import Http
from statelog_schemas.api.conversation import ConversationStep, GetConversation
from statelog_schemas.api.request import given
from statelog_schemas.errors import InvalidInput

PAGE_VERSIONS = 500


class ConversationMethods:
    _http: Http

    def conversation(
        self,
        agent_id: str,
        *,
        first: int = 0,
        last: int | None = None,
        limit: int | None = None,
        text_max: int | None = None,
        image_bytes_max: int | None = None,
    ) -> list[ConversationStep]:
        """The steps of the conversation as it stood at `last`, oldest first, or the latest `limit` of them.

        An earlier step comes too if a version from `first` on has added to it, as with a tool's result. So
        to follow an agent, ask from the first version that you have not seen, and keep the steps by version.
        """
        if limit is not None and limit < 1:
            raise InvalidInput(f"The limit must be at least 1, not {limit}.")
        sizes = given(last=last, text_max=text_max, image_bytes_max=image_bytes_max)
        request = GetConversation(
            agent=agent_id, first=first, limit=min(2 * (limit or PAGE_VERSIONS), PAGE_VERSIONS), **sizes
        )
        steps: dict[int, ConversationStep] = {}
        while True:
            page = self._http.ask(request)
            # Pages come newest first, and the newer has the later form of a step.
            steps = {step["version"]: step for step in page["steps"]} | steps
            has_enough = limit and sum(version >= page["first"] for version in steps) >= limit
            if has_enough or page["first"] <= max(first, page["earliest"]):
                return [steps[version] for version in sorted(steps)][-(limit or 0) :]
            request = replace(request, last=page["first"] - 1)
