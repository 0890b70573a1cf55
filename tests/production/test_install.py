import pytest

from tools.check_install import install_and_use


@pytest.mark.install
def test_the_wheel_runs_a_command_a_dag_and_the_pages(tmp_path, capfd):
    install_and_use("wheel", tmp_path)
    assert "out verifies" in capfd.readouterr().out
