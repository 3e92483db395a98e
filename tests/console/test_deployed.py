"""The console as a team runs it: with Kafka and a ClickHouse server, behind a proxy, under a path.

Only such a store can be edited while the server runs, so damage is tested here too.
"""

import uuid
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from statelog_infra.topics import ensure_topics
from statelog_schemas.record import Ref
from statelog_schemas.times import now_us
from statelog_schemas.topics import KafkaSettings
from statelog_sinks.clickhouse.store import Store
from tests.support.browser import address, card, forgive
from tests.support.chains import Chain
from tests.support.kafka import delete_topics
from tests.support.programs import eventually
from tests.support.proxy import PathProxy
from tests.support.receivers import Inbox
from tests.support.server import Server
from tests.support.stores import tamper

pytestmark = pytest.mark.kafka


@pytest.fixture(scope="module")
def console(tmp_path_factory, broker, clickhouse_server):
    folder, name = tmp_path_factory.mktemp("deployed"), f"console_{uuid.uuid4().hex[:12]}"
    (folder / "rules.yml").write_text(
        "rules: [{alert: Risky, agents: {type: loan}, invariant: state.risk < 1.0}]"
    )
    ensure_topics(kafka := KafkaSettings(broker.bootstrap, prefix=name), partitions=1)
    with PathProxy("/tools/statelog") as proxy, Inbox() as pager:
        options = ["--clickhouse", clickhouse_server.url, "--database", name, "--rules", folder / "rules.yml"]
        options += ["--public-url", proxy.url, "--webhook", pager.url]
        with (
            Server(folder, *options, kafka=kafka) as server,
            Store.open(clickhouse_server.url, database=name) as store,
        ):
            proxy.upstream_port = server.port
            yield SimpleNamespace(url=proxy.url, server=server, pager=pager, store=store)
    delete_topics(kafka)


def test_a_notification_leads_through_the_proxy_to_its_cause(page, console):
    loan = Chain("loan 1/a&b", {"risk": 0.1}, agent_type="loan", start_us=now_us(), step_us=1)
    console.server.send(loan.add({"risk": 1.5}, intent="misread").add({"risk": 2.5}).messages)
    [alert] = eventually(lambda: console.pager.alerts)
    page.goto(alert["link"])
    expect(page.get_by_text("Live, kafka")).to_be_visible()
    expect(page.locator(".alert-notice")).to_contain_text("Risky")
    expect(card(page, "Mutation 1")).to_contain_text("misread")
    expect(card(page, "State").locator(".changed")).to_have_text(["risk: 0.1", "risk: 1.5"])
    expect(page.get_by_text("3 records intact")).to_be_visible()

    page.get_by_role("link", name="SQL", exact=True).click()
    page.get_by_role("button", name="Run").click()
    expect(card(page, "Result")).to_contain_text("misread")
    page.goto(f"{console.url}/docs")
    expect(page.locator("main")).to_contain_text("/v1/mutations")


def test_a_stalled_worker_shows_as_not_ready_until_it_goes_on(page, console):
    workers = console.server.children()
    page.goto(f"{console.url}/#/graph")
    try:
        for worker in workers:
            worker.suspend()
        expect(page.get_by_text("Not ready, kafka")).to_be_visible(timeout=90_000)
        expect(page.get_by_role("status")).to_have_text("The worker is not ready.")
    finally:
        for worker in workers:
            worker.resume()
    expect(page.get_by_text("Live, kafka")).to_be_visible(timeout=90_000)
    expect(page.get_by_role("status")).to_have_count(0)


def test_forged_tags_are_not_intact(page, console):
    console.server.send(Chain("tagged", {}, tags={"team": "a"}).messages)
    tamper(console.store, "ALTER TABLE heads UPDATE tags = map('team', 'b') WHERE agent_id = 'tagged'")
    page.goto(console.url + address("agent", id="tagged"))
    expect(page.get_by_text("Not intact: The table heads does not match the records")).to_be_visible()


def test_an_edited_spike_gives_its_error_in_the_plot_and_the_graph(page, console):
    # The anchor keeps the latest state readable, so only the plot and the graph come to the damage.
    chain = Chain("spiked", {"n": 1}).add({"n": 99}).add({"n": 1}, anchor_reason="size")
    console.server.send([*chain.messages, *Chain("reader", {}, parents=[Ref("spiked", 1)]).messages])
    smoothed = "ops = [('replace', '/n', '1', '1')]"
    tamper(console.store, f"ALTER TABLE records UPDATE {smoothed} WHERE agent_id = 'spiked' AND version = 1")
    message = "Version 1 of agent 'spiked' does not match its hash."
    page.goto(console.url + address("agent", id="spiked", path="/n"))
    expect(page.locator(".plot")).to_have_text(message)
    page.goto(console.url + address("graph", agent="reader"))
    expect(page.get_by_role("alert")).to_contain_text(message)
    expect(page.locator("a.damaged")).to_have_count(1)
    forgive(page, "409")
