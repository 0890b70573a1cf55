"""Hadoop's rules for a child process. tests/parity holds those that show in part files to Hadoop itself."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from airflow_amr.model.errors import OutageError, ProgramError
from airflow_amr.runtime.program.process import MAX_COUNTERS, TAIL_BYTES, Reporter
from tests.bench import REPOSITORY
from tests.runtime.program.stages import run_program, shell

MUCH = b"0123456789abcde\n" * 200_000
# It leaves the session, the folder and the environment, and its own child is what must end.
DAEMON = """
mkfifo $TMPDIR/ready
(cd /; env -i setsid sh -c "sleep 600 & echo \\$! > $TMPDIR/ready; wait" </dev/null >/dev/null 2>&1 &)
daemon=$(cat $TMPDIR/ready)
"""


def variables(folder, *options, **more):
    return dict(
        line.split("=", 1) for line in run_program(folder, "env", b"\n", *options, **more).output.decode().splitlines()
    )


def test_task_variables_have_both_spellings(tmp_path):
    seen = variables(tmp_path)
    for new, old, value in [
        ("mapreduce_job_id", "mapred_job_id", "job_20240101_0255"),
        ("mapreduce_task_id", "mapred_tip_id", "task_20240101_0255_m_000003"),
        ("mapreduce_task_attempt_id", "mapred_task_id", "attempt_20240101_0255_m_000003_1"),
        ("mapreduce_task_partition", "mapred_task_partition", "3"),
        ("mapreduce_map_input_file", "map_input_file", "file:/in"),
        ("mapreduce_map_input_start", "map_input_start", "4"),
    ]:
        assert seen[new] == seen[old] == value


def test_a_program_sees_no_settings_of_airflows(tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW__CORE__FERNET_KEY", "secret")
    assert "secret" not in variables(tmp_path).values()


def test_container_variables_belong_to_one_stage_and_may_extend_the_hosts(tmp_path, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", "/host")
    options = ("-D", "mapreduce.reduce.env=LD_LIBRARY_PATH=$LD_LIBRARY_PATH:/own,LC_ALL=C")
    reducer = variables(tmp_path, *options, stage="reduce")
    assert (reducer["LD_LIBRARY_PATH"], reducer["LC_ALL"]) == ("/host:/own", "C")
    assert variables(tmp_path, *options)["LD_LIBRARY_PATH"] == "/host"


def test_a_side_file_comes_before_the_path(tmp_path):
    assert run_program(tmp_path, "cat", b"", files={"cat": "#!/bin/sh\necho mine"}).output == b"mine\n"


def test_a_missing_interpreter_is_named_as_a_cause(tmp_path):
    with pytest.raises(ProgramError, match=r"could not be started.*the interpreter on its #! line"):
        run_program(tmp_path, "run", b"", files={"run": "#!/no/such/python\n"})


@pytest.mark.parametrize(
    ("script", "message"), [("exit 3", "exited with code 3"), ("kill -9 $$", "killed by signal 9")]
)
def test_a_failure_shows_how_it_ended_and_its_stderr(tmp_path, script, message):
    with pytest.raises(ProgramError, match=f"(?s){message}.*last words"):
        shell(tmp_path, f"echo last words >&2; {script}")


def test_a_silent_program_is_killed_with_its_children(tmp_path):
    with pytest.raises(ProgramError, match="neither read nor wrote for 1 seconds"):
        shell(tmp_path, f"sleep 600 & echo $! > {tmp_path}/pid; wait", b"", "-D", "mapred.task.timeout=1000")
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


@pytest.mark.parametrize("closed", ["", ">/dev/null", "2>/dev/null"])
def test_a_background_child_that_holds_a_pipe_is_named_as_the_cause(tmp_path, closed):
    said = "exited with code 0, but a process that it had started kept its stdout or stderr open"
    with pytest.raises(ProgramError, match=said) as caught:
        shell(tmp_path, f"sleep 600 {closed} & echo $! > {tmp_path}/pid", b"", "-D", "mapred.task.timeout=1000")
    assert "was killed" not in str(caught.value)
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


def test_what_a_background_child_prints_later_is_kept(tmp_path):
    assert shell(tmp_path, "(while kill -0 $$; do sleep 0.05; done; echo late) & echo early").output == b"early\nlate\n"


def test_a_failure_does_not_wait_for_a_background_child(tmp_path):
    with pytest.raises(ProgramError, match=r"exited with code 3\. The end of its stderr:\nlast words"):
        shell(tmp_path, "sleep 600 & echo last words >&2; exit 3", b"", "-D", "mapred.task.timeout=20000")


def test_a_daemon_ends_with_its_program(tmp_path):
    assert not psutil.pid_exists(int(shell(tmp_path, f"{DAEMON}kill -0 $daemon && echo $daemon").output))


def test_a_daemon_ends_when_its_worker_is_killed(tmp_path):
    os.mkfifo(tmp_path / "pid")
    script = f"{DAEMON}echo $daemon > {tmp_path}/pid; sleep 600"
    code = f"from tests.runtime.program.stages import shell; shell({str(tmp_path)!r}, {script!r})"
    with subprocess.Popen([sys.executable, "-c", code], cwd=REPOSITORY, process_group=0) as worker:
        daemon = psutil.Process(int((tmp_path / "pid").read_text()))
        os.killpg(worker.pid, signal.SIGKILL)
    deadline = time.monotonic() + 30
    while daemon.is_running():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_losing_the_programs_parent_is_an_outage_and_the_next_program_runs(tmp_path):
    with pytest.raises(OutageError, match="killed, perhaps for lack of memory"):
        shell(tmp_path, "kill -9 $PPID")
    idle = psutil.Process(int(shell(tmp_path, "echo $PPID").output))
    idle.kill()
    os.waitid(os.P_PID, idle.pid, os.WEXITED | os.WNOWAIT)
    assert shell(tmp_path, "echo again").output == b"again\n"


def test_a_program_starts_with_only_its_pipes_and_no_ignored_signal(tmp_path):
    assert run_program(tmp_path, "ls /proc/self/fd", b"").output.split() == [b"0", b"1", b"2", b"3"]  # 3 is the listing
    ignored = int(run_program(tmp_path, "grep SigIgn /proc/self/status", b"").output.split()[1], 16)
    assert not ignored & (1 << signal.SIGPIPE - 1 | 1 << signal.SIGXFSZ - 1)


def test_a_program_that_prints_for_ever_is_killed(tmp_path):
    with pytest.raises(ProgramError, match=r"printed more than 100,000 bytes.*amr\.task\.output\.limit"):
        run_program(tmp_path, "yes", b"", "-D", "amr.task.output.limit=100000")


def test_stderr_counts_as_progress(tmp_path):
    script = "for _ in $(seq 30); do echo reporter:status:busy >&2; sleep 0.1; done; echo done"
    assert shell(tmp_path, script, b"", "-D", "mapreduce.task.timeout=2000").output == b"done\n"


def test_leaving_much_input_unread_fails_unless_mappers_may(tmp_path):
    tolerate = ("-D", "stream.minRecWrittenToEnableSkip_=0")
    assert run_program(tmp_path, "head -n 1", MUCH, *tolerate).output == MUCH[:16]
    for options, stage in (((), "map"), (tolerate, "reduce")):
        with pytest.raises(ProgramError, match="before it had read its input"):
            run_program(tmp_path, "head -n 1", MUCH, *options, stage=stage)


def test_a_reducer_with_no_input_loses_its_output_and_counters_but_not_its_exit_code(tmp_path):
    ran = shell(tmp_path, "echo row; echo reporter:counter:a,b,1 >&2", stage="reduce")
    assert (ran.output, ran.reporter.counters) == (b"", {})
    with pytest.raises(ProgramError, match="code 1"):
        shell(tmp_path, "exit 1", stage="reduce")


def test_files_left_in_the_tasks_output_folder_are_refused(tmp_path):
    with pytest.raises(ProgramError, match="cannot be audited"):
        shell(tmp_path, "touch $mapred_work_output_dir/extra")


def test_a_flood_on_stderr_is_drained_and_cut_short(tmp_path):
    ran = shell(tmp_path, "yes noise | head -n 3000000 >&2; echo reporter:counter:a,b,2 >&2; echo end >&2; cat", MUCH)
    assert (ran.output, ran.reporter.counters) == (MUCH, {"a": {"b": 2}})
    assert ran.reporter.tail.endswith("noise\nend")
    assert len(ran.reporter.tail) <= TAIL_BYTES


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_reports_are_read_wherever_the_pipe_cuts_them(size):
    lines = ["r>counter:g,n,2", "r>counter:g,n,-5\r", "r>counter:g,n,1.5", "r>counter:g,n,1,1", "said r>counter:g,n,9"]
    data, reporter = (
        "\n".join([*lines, "r>status:one", "r>status: two ", "r>counter:g,last,1"]).encode(),
        Reporter(b"r>"),
    )
    for start in range(0, len(data), size):
        reporter.read(data[start : start + size])
    reporter.end()
    assert (reporter.counters, reporter.status) == ({"g": {"n": -3, "last": 1}}, "two")
    assert reporter.tail == "said r>counter:g,n,9"


def test_counters_past_hadoops_limit_are_not_kept():
    reporter = Reporter(b"")
    reporter.read(b"".join(b"counter:g,%d,1\n" % number for number in range(500)))
    assert len(reporter.counters["g"]) == MAX_COUNTERS
