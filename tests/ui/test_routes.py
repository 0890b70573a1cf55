"""Who may see and do what. The tests share one server, and those that change the ledger come last."""

import json
import re
import shlex
import socket
import time
from pathlib import Path

import pytest
import requests

from airflow_amr.ledger import workers
from airflow_amr.model.manifest import Owner
from tests.bench import Bench
from tests.ui.site import FAB, MARKUP, Site, run_jobs
from tools.airflow_home import AirflowHome

pytestmark = pytest.mark.servers

RUN = "/amr/run?run_id=run%2B1%3Aa&dag_id="
WORKER, RELEASE = "/amr/worker?name=local-1", "/amr/worker/release?name=local-1"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    elsewhere = {"conn_type": "amr", "extra": {"home": str(folder / "elsewhere/home")}}
    env = FAB | {"AIRFLOW_CONN_ELSEWHERE": json.dumps(elsewhere), "AIRFLOW_CONN_BROKEN": "{not json"}
    with AirflowHome(folder / "airflow", env=env) as home, Bench(folder, home=str(home.amr_home)) as bench:
        site = Site(home, bench, run_jobs(bench))
        home.start("api-server")
        yield site


def origin_text(trace):
    return trace["origin"]["lines"][0]["text"]


def every_route(site):
    """Each with an address that would show an administrator something of the other DAG."""
    query = "?dag_id=secret_dag&run_id=run%2B1%3Aa&line=1&name=local-1"
    for method, path in site.routes:
        name = "pages.css" if "static" in path else site.caught
        yield method, path, "/amr" + path.format(job_id=site.job("secret_count").split("/")[-1], name=name) + query


def test_every_route_refuses_an_anonymous_caller(site):
    assert len(site.routes) >= 11
    for method, path, address in every_route(site):
        for answer in (site.ask(None, address, method), site.ask(None, address + "&format=json", method)):
            assert answer.status_code == 401, path
            assert "secret.txt" not in answer.text
        assert site.ask(None, address, method, {"Authorization": "Bearer forged"}).status_code == 403, path
    for address in ("/amr/docs", "/amr/redoc", "/amr/openapi.json"):
        assert site.ask(None, address).status_code == 404


@pytest.mark.parametrize("user", ["sales", "one_dag_keeper", "nobody"])
def test_every_route_keeps_a_dag_from_a_user_limited_to_another(site, user):
    shared = {"/", "/workers", "/static/{name}"} | ({"/worker"} if user != "nobody" else set())
    for method, path, address in every_route(site):
        answer = site.ask(user, address + "&format=json", method)
        assert answer.status_code in ((200,) if path in shared else (403, 404)), path
        assert "secret" not in answer.text, path
        if method == "GET":
            assert site.ask("admin", address).status_code == 200, path


def test_no_link_leads_a_limited_user_to_another_dags_names_paths_or_records(site):
    answers = site.crawl("sales")
    assert {address for address, answer in answers.items() if "secret" in answer.text} == set()
    assert {answer.status_code for answer in answers.values()} <= {200, 409}
    assert any("/trace?" in address for address in answers)
    worker = site.json("sales", WORKER)
    assert (worker["standing"], worker["affected_elsewhere"], worker["findings"]) == ("quarantined", 2, [])
    assert "secret_dag" in site.ask("admin", WORKER).text


@pytest.mark.parametrize("dag_id", ["~", "", "sales&dag_id=secret_dag", "secret_dag&dag_id=sales"])
def test_no_spelling_of_a_dag_id_opens_another_dag(site, dag_id):
    assert "secret" not in site.ask("sales", f"{RUN}{dag_id}&format=json").text


def test_each_hop_of_a_trace_needs_the_right_to_its_dag(site):
    for address in (site.job("last", "/trace?line=2&way=first"), site.job("first", "/trace?line=2&way=all")):
        refused, allowed = site.json("sales", address), site.json("admin", address)
        assert (refused["listings"], refused["exact"]) == ([], False)
        assert [note["kind"] for note in refused["notes"]] == ["withheld"]
        assert {line["text"] for each in allowed["listings"] for line in each["lines"]} == {origin_text(allowed)}
    assert site.json("sales", site.job("last", "/records?side=input"))["files"] == []
    assert site.ask("sales", site.job("last", "/trace?side=input&line=1")).status_code == 403


@pytest.mark.parametrize("user", ["viewer", "no_logs"])
def test_records_and_evidence_need_more_than_verdicts_do(site, user):
    finding = site.job("secret_count", f"/attempts/{site.caught}")
    seen = site.json(user, finding)
    assert (seen["attempt"]["blame"], seen["differences"]) == ("convicted", None)
    assert site.json("user", finding)["differences"]["counts"]["altered"] == 2
    for address in (f"{finding}/evidence", site.job("first", "/records"), site.job("first", "/trace?line=1")):
        refused = site.ask(user, address)
        assert refused.status_code == 403
        assert "edit this DAG and to read its task logs" in refused.text
        assert site.ask("user", address).status_code == 200


def test_a_failures_message_is_treated_as_a_task_log(site):
    for address in (RUN + "secret_dag", site.job("secret_crash"), site.job("secret_crash", "/attempts/m-00000.0")):
        assert "secret stderr &lt;b&gt;" in site.ask("viewer", address).text
        assert "right to read this DAG&#39;s task logs" in site.ask("no_logs", address).text
        assert "secret stderr" not in json.dumps(site.json("no_logs", address))
    assert site.json("viewer", address)["stderr"] is None
    assert "secret stderr" in site.json("user", address)["stderr"]


def test_only_a_slices_administrators_learn_the_cause_of_an_outage(site):
    evidence = Path(next(each.evidence for each in site.reports["secret_count"].attempts if each.name == site.caught))
    address = site.job("secret_count", f"/attempts/{site.caught}/evidence?format=json")
    aside = evidence.rename(evidence.with_name("aside"))
    evidence.mkdir()
    try:
        user, administrator = site.ask("user", address), site.ask("op", address)
    finally:
        evidence.rmdir()
        aside.rename(evidence)
    assert (user.status_code, administrator.status_code) == (503, 503)
    assert str(evidence) in administrator.text
    assert str(evidence.parent) not in user.text


def test_only_a_slices_administrators_see_jobs_of_the_command_line(site):
    for user, status in {"admin": 200, "op": 200, "user": 404, "viewer": 404, "one_dag_keeper": 404}.items():
        assert site.ask(user, site.job("", "/records")).status_code == status, user
        assert ("secret_command" in site.ask(user, "/amr/").text) == (status == 200), user


def test_markup_stays_text_under_a_strict_policy(site):
    wanted = "?q=" + requests.utils.quote(MARKUP)
    finding = site.job("secret_count", f"/attempts/{site.caught}")
    for address in (
        site.job("first", f"/records{wanted}"),
        site.job("first", "/trace?side=input&line=1&way=forward"),
        f"/amr/{wanted}",
        finding,
    ):
        answer = site.ask("admin", address)
        assert "&lt;img" in answer.text
        assert "<img" not in answer.text
        assert "default-src 'none'" in answer.headers["content-security-policy"]
        assert "unsafe" not in answer.headers["content-security-policy"]


def test_the_run_tab_puts_failures_first_and_a_task_shows_only_its_job(site):
    run = site.json("viewer", RUN + "secret_dag")
    assert [each["job"]["name"] for each in run["jobs"]] == ["secret_crash", "secret_count", "secret_middle"]
    assert run["jobs"][1]["culprits"] == [{"worker": "local-1", "blame": "convicted", "standing": "quarantined"}]
    assert "fix it and clear the job's task" in run["jobs"][0]["steps"][-1]["words"]
    task = site.json("viewer", RUN + "sales&task_id=last&map_index={MAP_INDEX}")
    assert [each["job"]["name"] for each in task["jobs"]] == ["last"]
    assert [node["job"]["name"] for node in task["lineage"]["nodes"].values()] == ["last", "secret_middle"]


def test_an_unaudited_output_is_marked_and_filters_find_it(site):
    for address in (RUN + "sales", "/amr/", site.job("unchecked"), WORKER):
        assert ">Unaudited<" in site.ask("admin", address).text, address
    filters = {
        "kind=unaudited": ["unchecked"],
        "kind=findings": ["secret_count"],
        "kind=unpublished": ["secret_crash"],
        "dag=sales&q=FIRST": ["first"],
        "q=%25": [],
    }
    for query, names in filters.items():
        assert [each["job"]["name"] for each in site.json("admin", f"/amr/?{query}")["jobs"]] == names


def test_paging_and_searching_go_through_every_line_of_every_part(site):
    for query, expected in (
        ("", site.bench.lines("first")),
        ("&q=DER%0912", [b"order\t12", *(b"order\t12%d" % n for n in range(10))]),
    ):
        place, found = {"file": 0, "line": 1}, []
        while place:
            page = site.json("sales", site.job("first", "/records?file={file}&line={line}".format(**place) + query))
            found += [line["text"].encode() for each in page["listings"] for line in each["lines"]]
            place = page["next"]
        assert sorted(found) == expected


@pytest.mark.parametrize(
    "rest",
    [
        "/records?file=9",
        "/records?file=../../etc/passwd",
        "/trace?line=0",
        "/trace?line=9999",
        "/attempts/x",
        "/attempts/%00?self=1",
        f"?skip={10**30}",
    ],
)
def test_a_mistaken_address_gets_a_reason(site, rest):
    answer = site.ask("admin", site.job("first", rest), headers={"Accept": "application/json"})
    assert answer.status_code in (404, 409, 422)
    assert answer.json()["detail"]


def test_an_inexact_answer_gives_the_command_that_refines_it(site):
    address = site.job("wide", "/trace?line=3")
    before = site.json("sales", address)
    assert (before["exact"], before["count"] > 100) == (False, True)
    assert "Inexact" in site.ask("sales", address).text
    refined = site.bench.cli(*shlex.split(before["refine"])[1:], env={"AMR_HOME": str(site.home.amr_home)})
    assert refined.returncode == 0, refined.stderr
    after = site.json("sales", address)
    assert (after["exact"], after["refine"]) == (True, None)
    assert [line["text"].upper() for line in after["listings"][0]["lines"]] == [origin_text(after)]


def test_release_needs_the_right_a_reason_and_our_own_form(site):
    def token(user):
        return re.search(r'name="token" value="(\w+)"', site.ask(user, WORKER).text)[1]

    def release(user, headers=(), **form):
        return site.ask(
            user, RELEASE, "POST", headers, data={"reason": "New memory for secret_dag."} | form
        ).status_code

    def last_event():
        with site.bench.amr.ledger.reading() as db:
            return workers.events(db, "local-1")[-1]

    assert 'name="token"' not in site.ask("user", WORKER).text
    assert release("user", token=token("op")) == 403
    assert release("op") == 403
    assert release("op", {"Authorization": "Bearer "}) == 403
    assert release("op", token=token("admin")) == 403
    assert release("op", {"Sec-Fetch-Site": "same-site"}, token=token("op")) == 403
    assert release("op", token=token("op"), reason=" ") == 409
    assert site.ask("op", RELEASE).status_code == 405
    assert last_event().standing == "quarantined"

    assert release("op", {"Sec-Fetch-Site": "same-origin"}, token=token("op")) == 303
    last = last_event()
    assert (last.standing, last.actor, last.reason) == ("trusted", "op", "New memory for secret_dag.")
    assert "secret" not in site.ask("sales", WORKER).text
    # A bearer token needs no form token, so this gets as far as finding that there is nothing to release.
    assert release(None, {"Authorization": f"Bearer {site.home.token('op')}"}) == 409


def test_every_slice_shows_and_one_that_hangs_breaks_nothing(site):
    with Bench(site.bench.folder / "elsewhere") as other:
        other.write("in.txt", "far away\n")
        report = other.run("-mapper cat -input in.txt -output out", owner=Owner("sales", "remote", "run+1:a"))
    with socket.create_server(("127.0.0.1", 0)) as silent:
        ledger = {"conn_type": "postgres", "host": "127.0.0.1", "port": silent.getsockname()[1], "password": "hunter2"}
        site.home.rest("POST", "connections", {"connection_id": "its_ledger"} | ledger)
        hung = {"connection_id": "hung", "conn_type": "amr", "extra": '{"ledger_conn_id": "its_ledger"}'}
        site.home.rest("POST", "connections", hung)
        (down,) = site.home.wait_until(lambda: time.sleep(1) or site.json("admin", "/amr/")["down"], "the new slice")
        assert down["slice"] == "hung"
        assert "hunter2" not in down["reason"]
        run = site.json("sales", RUN + "sales")
        assert run["down"] == [{"slice": None, "reason": None}]
        assert {(each["slice"], each["job"]["name"]) for each in run["jobs"]} >= {
            ("", "first"),
            ("elsewhere", "remote"),
        }
        assert site.ask("sales", "/amr/jobs/any?slice=hung").status_code == 503
    remote = f"/amr/jobs/{report.record.plan.job.id}/records"
    assert "far away" in site.ask("sales", f"{remote}?slice=elsewhere").text
    assert {site.ask("admin", remote + query).status_code for query in ("", "?slice=its_ledger")} == {404}

    fixed = {"extra": json.dumps({"home": str(other.home)})}
    site.home.rest("PATCH", "connections/hung", hung | fixed)
    site.home.wait_until(lambda: time.sleep(1) or not site.json("admin", "/amr/")["down"], "the slice to be back")
    assert [each["job"]["name"] for each in site.json("admin", "/amr/?q=remote")["jobs"]] == ["remote"]
