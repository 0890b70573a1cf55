import pytest

from tools.crashes import VICTIMS, Trial


@pytest.mark.parametrize("victim", [each for each in VICTIMS if each != "publisher"])
def test_a_kill_at_a_random_moment_costs_nothing(tmp_path, victim):
    Trial(VICTIMS.index(victim), tmp_path, victim).run()


@pytest.mark.parametrize("step", range(8))
def test_a_kill_at_each_step_of_the_swap_costs_nothing(tmp_path, step):
    trial = Trial(step, tmp_path, "publisher", step)
    trial.run()
    assert trial.killed
