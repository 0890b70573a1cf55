from itertools import cycle

import pytest

from tools.crashes import SIGNALS, STEPS, VICTIMS, Publishing, RandomKill, applies


@pytest.mark.slow
@pytest.mark.parametrize("victim", VICTIMS)
def test_a_kill_at_a_random_moment_costs_nothing(tmp_path, victim):
    RandomKill(VICTIMS.index(victim), tmp_path).run()


@pytest.mark.slow
@pytest.mark.parametrize("faults", [("SIGKILL",), SIGNALS, ("ledger stays down",)], ids=lambda faults: faults[0])
def test_after_a_fault_at_each_step_storage_ledger_exit_code_and_json_agree(bench, faults):
    publishing = Publishing(bench)
    for step, fault, exchange in zip(STEPS, cycle(faults), cycle((True, False))):
        if applies(fault, step):
            publishing.run(fault, step, exchange)


@pytest.mark.parametrize("fault", ["ledger fails once", "storage fails once"])
def test_a_passing_error_around_the_swap_is_settled_by_the_command_itself(bench, fault):
    publishing = Publishing(bench)
    for step in ("journalling", "old moved away", "swapped"):
        publishing.run(fault, step)
