"""Chromium on the Airflow that `make ui` starts. The tests share one login, and the release comes last."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import pytest
from playwright.sync_api import expect, sync_playwright

from airflow_amr.driver.loop import finish
from airflow_amr.model.manifest import Owner
from tests.bench import REPOSITORY, Bench

CHROMIUM = shutil.which("chromium")
QUIET = "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"
PATIENCE_MS = 120_000

pytestmark = [pytest.mark.servers, pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")]


class Demo(NamedTuple):
    url: str
    password: str
    folder: Path

    def run_id(self, dag_id):
        return json.loads((self.folder / "runs.json").read_text())[dag_id]

    def run(self, dag_id):
        return f"{self.url}/dags/{dag_id}/runs/{quote(self.run_id(dag_id), safe='')}"


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    command = [sys.executable, "-m", "tools.ui", "--folder", folder]
    with subprocess.Popen(command, cwd=REPOSITORY, stdout=subprocess.PIPE, text=True) as process:
        try:
            said = next(line for line in process.stdout if "password" in line)
            yield Demo(*re.search(r"(http://127.0.0.1:\d+).* (\S+)$", said).groups(), folder)
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def logged_in(demo):
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET.split())
        page = browser.new_context(viewport={"width": 1500, "height": 750}).new_page()
        page.context.grant_permissions(["clipboard-read", "clipboard-write"])
        page.context.set_default_timeout(PATIENCE_MS)
        page.goto(f"{demo.url}/plugin/amr")
        page.locator("[name=username]").fill("admin")
        page.locator("[name=password]").fill(demo.password)
        page.keyboard.press("Enter")
        expect(page.get_by_role("link", name="MapReduce")).to_be_visible()
        yield page


@pytest.fixture
def page(logged_in):
    """The test fails if one of our pages logs an error, as it does when it breaks its own security policy."""
    errors = []

    def note(message):
        if message.type == "error" and "/amr/" in message.location["url"]:
            errors.append(message.text)

    logged_in.on("console", note)
    yield logged_in
    logged_in.remove_listener("console", note)
    assert errors == []


@pytest.fixture
def frame(page):
    return page.frame_locator("iframe")


def test_a_caught_cheat_is_followed_to_its_evidence(demo, page, frame, tmp_path):
    page.goto(demo.run("bad_night"))
    page.locator("a[href$='plugin/amr-run']").click()
    expect(frame.get_by_role("heading", level=1)).to_contain_text("These tasks could not run: report.")
    blocked, rerouted = frame.get_by_role("article").nth(0), frame.get_by_role("article").nth(1)
    expect(blocked).to_contain_text(re.compile("Blocked.*unverifiable.*clear the job's task", re.DOTALL))
    expect(rerouted).to_contain_text(re.compile(r"was wrong\s+on\s+local-1\s+Convicted"))
    expect(rerouted).to_contain_text("could not stop an intruder")
    expect(rerouted.locator("line.reroute")).to_have_count(1)

    rerouted.get_by_role("link", name="was wrong").click()
    worker, auditor = (frame.locator(".sides tbody tr").first.locator(".record").nth(side) for side in (0, 1))
    assert worker.text_content().replace("\t9", "\t1") == auditor.text_content() != worker.text_content()
    with page.expect_download() as download:
        frame.get_by_role("link", name="Download evidence").click()
    download.value.save_as(tmp_path / "evidence.tar")
    with Bench(tmp_path) as bench:
        verified = bench.cli("verify", "evidence.tar", env={"AMR_HOME": str(demo.folder / "amr")})
    assert verified.returncode == 0, verified.stderr
    assert "local-1" in verified.stdout

    frame.get_by_role("link", name="bad_night").click()
    blocked.get_by_role("link", name="Open sample.audit").click()
    expect(page).to_have_url(re.compile(r"/tasks/sample\.audit$"))
    page.locator("a[href$='plugin/amr-task']").first.click()
    expect(frame.get_by_role("article")).to_have_count(1)


def test_a_movie_rating_is_clicked_through_to_its_tweets_and_back(demo, page, frame):
    page.goto(demo.run("movie_ratings") + "/plugin/amr-run")
    frame.get_by_role("article", name="Job ratings").get_by_role("link", name="Browse and trace").click()
    frame.get_by_role("searchbox").fill("eclipse")
    page.keyboard.press("Enter")
    expect(frame.locator("a.record mark").first).to_be_visible()
    rating, first = frame.locator("a.record").last.text_content().strip(), frame.locator("a.record").first
    frame.locator("a.record").last.click()
    for source in ("counts/part-", "ngrams/part-"):
        expect(frame.locator("caption").first).to_contain_text(source)
        first.press("Enter")
    expect(frame.locator("caption").first).to_contain_text("tweets.txt")
    expect(first).to_contain_text("eclipse", ignore_case=True)

    first.click()
    frame.get_by_role("link", name="All outputs").click()
    frame.locator("a.record", has_text=rating).click()
    expect(frame.locator(".origin")).to_have_text(rating)
    frame.get_by_role("link", name="First inputs").click()
    _, _, november, december = rating.split("\t")
    expect(frame.locator("a.record")).to_have_count(int(november) + int(december))
    expect(frame.locator(".badge")).to_contain_text("As recorded")
    command = shlex.split(frame.locator(".note pre").text_content())
    subprocess.run(command, env=os.environ | {"AMR_HOME": str(demo.folder / "amr")}, check=True, capture_output=True)
    frame.get_by_role("link", name="First inputs").click()
    expect(frame.locator(".badge")).to_contain_text("Exact")
    tweets = [text.strip() for text in frame.locator("a.record").all_text_contents()]
    assert set(tweets) <= set((demo.folder / "amr/movies/synthetic/tweets.txt").read_text().splitlines())
    assert {"eclipse" in tweet.lower() for tweet in tweets} == {True}

    frame.get_by_role("link", name="Copy link").click()
    expect(frame.get_by_role("link", name="Copied")).to_be_visible()
    page.goto(page.evaluate("navigator.clipboard.readText()"))
    expect(frame.locator("a.record")).to_have_text(tweets)


def test_the_tab_follows_a_job_live_and_its_markup_stays_text(demo, page, frame, tmp_path):
    markup = "<img src=x onerror=\"parent.document.title='taken'\"><script>parent.document.title='taken'</script>"
    page.goto(demo.run("word_count") + "/tasks/report/plugin/amr-task")
    expect(frame.get_by_role("heading", level=1)).to_have_text("This task has submitted no MapReduce job")
    with Bench(tmp_path, home=str(demo.folder / "amr")) as bench:
        bench.write("in.txt", markup + "\n")
        command = "-D 'mapreduce.job.name=<b>bold</b>' -mapper cat -numReduceTasks 0 -input in.txt -output out"
        job_id = bench.submit(
            command, owner=Owner("word_count", "extra", demo.run_id("word_count")), audit_task_id="report"
        )
        expect(frame.get_by_role("article")).to_contain_text(re.compile("Running.*<b>bold</b>.*0 of", re.DOTALL))
        finish(bench.amr, job_id)
    frame.get_by_role("link", name="Browse and trace").click()
    frame.locator("a.record").click()
    expect(frame.locator(".origin")).to_have_text(markup)
    expect(frame.locator("a.record")).to_have_text(markup)
    expect(frame.locator("main img, main script")).to_have_count(0)
    assert page.title() != "taken"


def test_a_job_whose_task_has_ended_without_it_comes_first_as_stalled(demo, page, tmp_path):
    run_id = demo.run_id("movie_ratings")
    with Bench(tmp_path, home=str(demo.folder / "amr")) as bench:
        bench.write("in.txt", "line\n")
        bench.submit("-mapper cat -input in.txt -output out", owner=Owner("movie_ratings", "find_paths", run_id))
    tab = page.context.new_page()
    tab.goto(f"{demo.url}/amr/run?dag_id=movie_ratings&run_id={quote(run_id)}")
    expect(tab.get_by_role("heading", level=1)).to_contain_text("1 of 5 jobs has stopped")
    expect(tab.get_by_role("article").first).to_contain_text(re.compile("Stalled.*Open find_paths", re.DOTALL))
    tab.close()


def test_the_pages_follow_airflows_theme(page, frame):
    page.get_by_role("link", name="MapReduce").first.click()
    for theme in ("dark", "light"):
        page.emulate_media(color_scheme=theme)
        expect(page.locator("html")).to_have_class(re.compile(theme))
        expect(frame.locator("html")).to_have_css("color-scheme", theme)


def test_a_worker_is_released_with_a_reason(demo, page, frame):
    page.goto(f"{demo.url}/plugin/amr")
    frame.get_by_role("link", name="local-1").click()
    expect(frame.get_by_role("row", name="movies/ratings")).to_be_visible()
    frame.get_by_label("Reason for release").fill("Its memory was replaced.")
    page.keyboard.press("Enter")
    expect(frame.get_by_role("row", name="Its memory was replaced.")).to_contain_text(
        re.compile("Trusted.*admin", re.S)
    )
