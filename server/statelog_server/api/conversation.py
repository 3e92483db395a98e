"""An agent as a conversation."""

from statelog_schemas.api.conversation import ConversationAnswer, GetConversation
from statelog_server.api.context import ReaderDep, SelfLimitedServicesDep
from statelog_server.api.routing import Routes
from statelog_server.auth.callers import READ
from statelog_server.conversation.paging import conversation_page

routes = Routes("reading")


@routes.add(READ)
def get_conversation(
    request: GetConversation, reader: ReaderDep, services: SelfLimitedServicesDep
) -> ConversationAnswer:
    """A page of the agent's messages and calls, with what each step changed in the rest of its state.

    For the page before, ask with `last` below this one's `first`. To follow the agent, ask with `first`
    above this one's `last`, and `newest` false.
    """
    return conversation_page(reader, request, services.settings.prices)
