import os
import subprocess
import sys


def test_the_plugin_adds_nothing_heavy_to_airflows_processes(tmp_path):
    script = (
        "import sys, airflow.plugins_manager; before = set(sys.modules); "
        "import airflow_amr.plugin; print(*sorted(set(sys.modules) - before))"
    )
    environment = os.environ | {"AIRFLOW_HOME": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True)
    assert set(done.stdout.splitlines()[-1].split()) - {"airflow_amr"} == {"airflow_amr.plugin"}
