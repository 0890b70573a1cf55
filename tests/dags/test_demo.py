import os
import re
import subprocess
import sys

import pytest

from tests.bench import REPOSITORY


@pytest.mark.servers
def test_the_demo_catches_its_cheat_and_traces_a_line(tmp_path):
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY)}
    demo = subprocess.run(
        [sys.executable, "-m", "tools.demo"], cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=900
    )
    assert demo.returncode == 0, demo.stderr
    assert re.search(r"local-1 +wrong", demo.stdout)
    assert "Convicted: local-1." in demo.stdout
    word, traced = re.search(r"the line '(\w+)\\t3' come from\?(.*)", demo.stdout, re.DOTALL).groups()
    assert traced.split().count(word) == 3
