"""A real API server under the FAB auth manager. In its ledger, what the sales DAG must not learn says "secret"."""

import html
import json
import re
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import requests

from airflow_amr.model.errors import ProgramError
from airflow_amr.model.manifest import Owner
from tests.bench import MAPPER, REDUCER, cheating

FAB = {"AIRFLOW__CORE__AUTH_MANAGER": "airflow.providers.fab.auth_manager.fab_auth_manager.FabAuthManager"}
MARKUP = "<img src=x onerror=alert(1)>"
COPY = "import sys\nfor line in sys.stdin:\n    print(line, end='')\n"


def run_jobs(bench):
    """sales.first feeds secret_dag.middle, which feeds sales.last. Returns the reports by task."""
    files = {
        "orders.txt": f"{MARKUP}\n" + "".join(f"order\t{number}\n" for number in range(250)),
        "secret.txt": f"{MARKUP.replace(' ', '/')}secret\n" * 500,  # either half has two of every 100th line
        "copy.py": COPY,
        "cheat.py": cheating(MAPPER, "alter"),
        "reducer.py": REDUCER,
        "crash.py": "import sys\nsys.exit('secret stderr <b>')",
    }
    for name, content in files.items():
        bench.write(name, content)
    copy, reports = "-files copy.py -mapper 'python3 copy.py' -numReduceTasks 0", {}

    def run(dag_id, task_id, command, **options):
        with pytest.raises(ProgramError) if "crash" in task_id else nullcontext():
            bench.run(f"-D mapreduce.job.maps=2 {command}", owner=Owner(dag_id, task_id, "run+1:a"), **options)
        reports[task_id] = bench.last_report()

    run("sales", "first", f"{copy} -input orders.txt -output first")
    run("secret_dag", "secret_middle", f"{copy} -input first -output middle")
    run("sales", "last", f"{copy} -input middle -output last")
    run("sales", "wide", "-mapper 'tr a-z A-Z' -numReduceTasks 0 -input orders.txt -output wide")
    run("sales", "unchecked", f"{copy} -input orders.txt -output unchecked", policy=None)
    run("", "", f"{copy} -input secret.txt -output secret_command")
    run(
        "secret_dag", "secret_crash", "-files crash.py -mapper 'python3 crash.py' -input secret.txt -output secret_none"
    )
    programs = "-files cheat.py,reducer.py -mapper 'python3 cheat.py' -reducer 'python3 reducer.py'"
    run("secret_dag", "secret_count", f"{programs} -input secret.txt -output secret_counts")
    return reports


class Site:
    def __init__(self, home, bench, reports):
        self.home, self.bench, self.reports = home, bench, reports
        script = [sys.executable, "-P", str(Path(__file__).with_name("fab_users.py"))]
        done = subprocess.run(script, env=home.env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]
        self.routes = json.loads(done.stdout.splitlines()[-1])
        self.caught = next(each.name for each in reports["secret_count"].attempts if each.blame)

    def job(self, task_id, rest=""):
        return f"/amr/jobs/{self.reports[task_id].record.plan.job.id}{rest}"

    def ask(self, user, address, method="GET", headers=(), **options):
        """With Airflow's cookie, as a browser would."""
        cookies = {"_token": self.home.token(user, user)} if user else {}
        options |= {"cookies": cookies, "headers": dict(headers), "allow_redirects": False, "timeout": 120}
        return requests.request(method, self.home.url + address, **options)

    def json(self, user, address):
        answer = self.ask(user, address, headers={"Accept": "application/json"})
        assert answer.status_code == 200, answer.text
        return answer.json()

    def crawl(self, user):
        """Every answer that links lead to, in HTML and JSON, taking one line of each file."""
        waiting, answers = ["/amr/"], {}
        while waiting:
            address = waiting.pop()
            if (kind := re.sub(r"[?&](line|skip)=\d+", "", address)) not in answers:
                answers[kind] = answer = self.ask(user, address)
                waiting += [html.unescape(each) for each in re.findall(r'href="(/amr/[^"#]*)', answer.text)]
        return answers
