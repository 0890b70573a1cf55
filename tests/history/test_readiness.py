import shutil

from airflow_amr.history.readiness import readiness
from airflow_amr.model.verdict import Policy
from tests.bench import Bench

COMMAND = "-input in.txt -output out -mapper cat -numReduceTasks 0 -D mapreduce.job.maps=1"


def why_not(bench, accountability=0.99, tamper_rate=0.05):
    return readiness(bench.amr, str(bench.folder / "out"), accountability, tamper_rate).why_not


def test_only_the_current_dataset_counts_and_only_if_it_was_audited_hard_enough(bench):
    bench.write("in.txt", "a\n")
    assert "no job has published" in why_not(bench)
    bench.run(COMMAND, Policy(0.99, 0.05))
    assert not why_not(bench)
    assert "0.999 is required" in why_not(bench, 0.999)
    assert "tamper rate" in why_not(bench, tamper_rate=0.01)
    bench.run(COMMAND, Policy(replay={"map": "off"}), overwrite=True)
    assert "replays turned off" in why_not(bench)
    bench.run(COMMAND, None, overwrite=True)
    assert "without an audit" in why_not(bench)


def test_a_dataset_that_changed_behind_the_ledgers_back_does_not_count(bench):
    bench.write("in.txt", "a\n")
    bench.run(COMMAND)
    bench.write("out/part-00001", "b\n")
    assert "changed" in why_not(bench)
    with Bench(bench.folder, home=str(bench.folder / "other")) as other:
        other.run(COMMAND, overwrite=True)
    assert "replaced" in why_not(bench)
    shutil.rmtree(bench.folder / "out")
    assert "removed" in why_not(bench)
