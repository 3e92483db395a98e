import statelog
from tests.support.disk import files_holding
from tests.support.journals import replayed

SECRETS = ("sk-state-0001", "sk-nested-002", "Bearer tok-003", "078-05-1120", "sk-tool-00005", "sk-meta-0006")


def test_no_secret_reaches_the_journal(log):
    state = {"api_key": SECRETS[0], "users": [{"ssn": SECRETS[3], "name": "n"}], "password_hint": "pet"}
    agent = log.agent("a", initial=state, secrets=["/users/*/ssn"], metadata={"api_key": SECRETS[5]})
    given = {"headers": {"Authorization": SECRETS[2]}, "url": f"/search?api_key={SECRETS[4]}"}
    cause = statelog.Cause("tool_call", "fetch", input=given, error=f"the key {SECRETS[0]} was refused")
    with agent.mutate(cause=cause) as draft:
        draft["config"] = ({"llm": {"API_KEY": SECRETS[1]}},)
        draft["users"].insert(0, {"ssn": SECRETS[3], "name": "m"})
    agent.checkpoint()
    agent.undo()
    assert agent.state == state
    assert files_holding(log._delivery.journal.folder, "password_hint")
    assert files_holding(log._delivery.journal.folder, *SECRETS) == []
    agent.close()
    hidden = statelog.Masked()
    masked = {"api_key": hidden, "users": [{"ssn": hidden, "name": "n"}], "password_hint": "pet"}
    assert log.agent("a").state == replayed(log, "a")[-1] == masked


def test_a_new_secret_alone_is_no_logged_change(log):
    agent = log.agent("a", initial={"password": "first-one"})
    assert agent.record({"password": "second-one"}) == 0
    assert agent.state == {"password": "second-one"}
