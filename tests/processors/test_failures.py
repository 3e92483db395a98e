"""What counts as a failure that repeats."""

import pytest

from statelog_processors.core.backtest import backtest
from statelog_processors.rules.loader import load_rules
from statelog_schemas.record.cause import Call
from tests.processors.calling import Caller


def fired(agent):
    return [(each.rule, each.status) for each in backtest(load_rules(None), agent.records)]


def test_a_model_may_be_tried_again_but_not_without_end():
    agent = Caller().user()
    for failures, expected in ((11, []), (12, [("RepeatedFailure", "resolved")])):
        for _ in range(failures):
            agent.log(Call("llm_call", "some-model", error="401 invalid key"))
        assert fired(agent.model(f"After {failures}")) == expected


@pytest.mark.parametrize(
    ("error", "alerts"), [({"code": 0, "message": "success"}, 0), ({"code": 7}, 1), ({"message": "No"}, 1)]
)
def test_an_error_member_that_says_all_is_well_is_no_failure(error, alerts):
    agent = Caller().user()
    for page in range(10, 16):
        agent.tools(("list", {"page": page}, {"error": error, "page": page}))
    assert len(fired(agent)) == alerts
