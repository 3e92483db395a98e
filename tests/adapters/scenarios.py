"""What agents do, and the rows that the same SQL must then give, whatever has logged them."""

from dataclasses import dataclass, field

import pytest

from tests.support.frameworks import Fail, Say, Use
from tests.support.frameworks.script import INPUT_TOKENS, MODEL, OUTPUT_TOKENS

INPUT, ANSWERED = ("user_input", "", ""), ("llm_call", MODEL, "")


def used(tool, error=""):
    return "tool_call", tool, error


@dataclass
class Scenario:
    replies: list
    # A text is a user's turn, and True or False a person's answer.
    turns: list
    # The kind and name of each call of the family, and a part of its error.
    calls: list
    statuses: list = field(default_factory=lambda: ["succeeded"])
    helper: list | None = None
    style: str = "async"
    agents: int = 1

    def play(self, driver, between=lambda: None):
        for turn in self.turns:
            if self.statuses[-1] == "failed":
                with pytest.raises(Exception, match="429"):
                    driver.say(turn)
            else:
                driver.say(turn) if isinstance(turn, str) else driver.answer(turn)
            between()

    def check(self, history, agent_id):
        family = f"family = '{agent_id}'"
        rows = history.sql(
            f"""SELECT kind, if(kind = 'approval', '', name) AS name, error, pending FROM calls
            WHERE {family} ORDER BY kind, name, error"""
        )
        expected = sorted(self.calls)
        assert [(row["kind"], row["name"]) for row in rows] == [each[:2] for each in expected]
        for row, (_, _, error) in zip(rows, expected, strict=True):
            assert error in row["error"] if error else row["error"] == "", row
            assert not row["pending"], row

        answers = self.calls.count(ANSWERED)
        [total] = history.sql(
            f"""SELECT ifNull(sum(input_tokens), 0) AS prompt, ifNull(sum(output_tokens), 0) AS answer,
            countIf(cost_usd > 0) AS priced, uniqExact(agent_id) AS agents FROM calls WHERE {family}"""
        )
        assert total == {
            "prompt": answers * INPUT_TOKENS,
            "answer": answers * OUTPUT_TOKENS,
            "priced": answers,
            "agents": self.agents,
        }
        runs = history.sql(f"SELECT status, error FROM runs WHERE {family} ORDER BY started")
        assert [row["status"] for row in runs] == self.statuses
        assert all(("429" in row["error"]) == (row["status"] == "failed") for row in runs)


LOOKUP, RESEARCH = Use(("lookup", {"order": "7"})), Use(("research", {"request": "Where is order 7?"}))
PAYOUT = Use(("payout", {"amount": 900}))
PLAIN = {
    "replies": [LOOKUP, Say("It has shipped."), Say("You are welcome.")],
    "turns": ["Where is order 7?", "Thanks."],
    "calls": [INPUT, ANSWERED, used("lookup"), ANSWERED, INPUT, ANSWERED],
    "statuses": ["succeeded", "succeeded"],
}

SCENARIOS = {
    "plain": Scenario(**PLAIN),
    "sync": Scenario(**PLAIN, style="sync"),
    "streaming": Scenario(**PLAIN, style="stream"),
    "parallel tools": Scenario(
        [
            Use(("lookup", {"order": "7"}), ("lookup", {"order": "8"}), ("note", {"text": "Asked."})),
            Say("Both."),
        ],
        ["Where are my orders?"],
        [INPUT, ANSWERED, used("lookup"), used("lookup"), used("note"), ANSWERED],
    ),
    "failing tool": Scenario(
        [Use(("refund", {"order": "7"}), ("note", {"text": "Asked."})), Say("I cannot.")],
        ["Refund order 7."],
        [INPUT, ANSWERED, used("refund", "Order 7 is too old."), used("note"), ANSWERED],
    ),
    "failing model": Scenario(
        [LOOKUP, Fail("429 Too Many Requests")],
        ["Where is order 7?"],
        [INPUT, ANSWERED, used("lookup"), ("llm_call", MODEL, "429 Too Many Requests")],
        ["failed"],
    ),
    "approval": Scenario(
        [PAYOUT, Say("Paid.")],
        ["Pay 900.", True],
        [INPUT, ANSWERED, ("approval", "", ""), used("payout"), ANSWERED],
    ),
    "sub-agent": Scenario(
        [RESEARCH, Say("It has shipped.")],
        ["Find out about order 7."],
        [INPUT, ANSWERED, used("research"), ANSWERED, used("lookup"), ANSWERED, ANSWERED],
        ["succeeded", "succeeded"],
        helper=[LOOKUP, Say("Shipped.")],
        agents=2,
    ),
}

# Only LangGraph and the OpenAI Agents SDK pass a sub-agent's question on to the caller.
ASKING_HELPER = Scenario(
    [RESEARCH, Say("Paid.")],
    ["Pay.", True],
    [INPUT, ANSWERED, used("research"), ANSWERED, ("approval", "", ""), used("payout"), ANSWERED, ANSWERED],
    ["succeeded", "succeeded"],
    helper=[PAYOUT, Say("Done.")],
    agents=2,
)
