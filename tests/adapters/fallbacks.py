"""pydantic-ai's FallbackModel: one model fails, one's answer is rejected, and the third answers."""

import pytest
from pydantic_ai import Agent
from pydantic_ai.exceptions import FallbackExceptionGroup
from pydantic_ai.messages import ModelResponse
from pydantic_ai.models.fallback import FallbackModel

from tests.support.frameworks import Fail, Say, Script
from tests.support.frameworks.pydantic_ai import model_for
from tests.support.frameworks.script import RateLimited


def play(capabilities, agent_id):
    def is_rude(response: ModelResponse) -> bool:
        return response.text == "No."

    def run(**replies):
        models = [model_for(Script([reply]), name) for name, reply in replies.items()]
        agent = Agent(FallbackModel(*models, fallback_on=[RateLimited, is_rude]), capabilities=capabilities)
        return agent.run_sync("Please.", conversation_id=agent_id)

    assert run(a=Fail("429"), b=Say("No."), c=Say("Yes.")).output == "Yes."
    with pytest.raises(FallbackExceptionGroup):
        run(d=Fail("429"), e=Fail("429"))


def check(history, agent_id):
    found = history.sql(
        "SELECT name, error != '', input_tokens FROM calls "
        f"WHERE agent_id = '{agent_id}' AND kind = 'llm_call' ORDER BY name"
    )
    assert [tuple(row.values()) for row in found] == [
        ("a", 1, None),
        ("b", 1, 100),
        ("c", 0, 100),
        ("d", 1, None),
        ("e", 1, None),
    ]
