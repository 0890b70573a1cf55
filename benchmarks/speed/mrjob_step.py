"""One streaming step, given as commands, for mrjob's local runner."""

from mrjob.job import MRJob
from mrjob.step import MRStep

STAGES = ("mapper", "combiner", "reducer")


class Step(MRJob):
    def configure_args(self):
        super().configure_args()
        for stage in STAGES:
            self.add_passthru_arg(f"--{stage}-command")
        self.add_passthru_arg("--whole-line-sort", action="store_true")

    def sort_values(self):
        return self.options.whole_line_sort

    def steps(self):
        commands = {f"{stage}_cmd": getattr(self.options, f"{stage}_command") for stage in STAGES}
        return [MRStep(**{name: command for name, command in commands.items() if command})]


if __name__ == "__main__":
    Step.run()
