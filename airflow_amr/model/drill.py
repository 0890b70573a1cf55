"""A request that chosen workers misbehave, so that ops can watch their alarms fire."""

from typing import TYPE_CHECKING, NamedTuple

from airflow_amr.model.errors import UsageError
from airflow_amr.model.recipe import Recipe
from airflow_amr.model.value import ROLES, Stage, Value

if TYPE_CHECKING:
    from airflow_amr.model.verdict import Policy


class Misbehaviour(NamedTuple):
    stages: tuple[Stage, ...]
    """Those in which it can happen. The first is the default."""
    words: str


_ANY = tuple(ROLES)
MISBEHAVIOURS = {
    "drop": Misbehaviour(_ANY, "drops rows"),
    "alter": Misbehaviour(_ANY, "alters values"),
    "invent": Misbehaviour(_ANY, "invents rows"),
    "duplicate": Misbehaviour(_ANY, "repeats rows"),
    "burst": Misbehaviour(_ANY, "drops one run of consecutive rows"),
    "reorder": Misbehaviour(_ANY, "reorders the values of a key, or the lines of a part file"),
    "wrong-partition": Misbehaviour(("map", "combine"), "sends rows to the wrong reducer"),
    "false-spans": Misbehaviour(_ANY, "gives the right output with false spans"),
    "wide-span": Misbehaviour(_ANY, "alters values, and claims one wide span to escape the sample"),
    "silent-end": Misbehaviour(_ANY, "prints nothing at the end of input"),
    "stateless": Misbehaviour(_ANY, "restarts the program as it goes, to print what a stateless replay would"),
    "cheating-combiner": Misbehaviour(("combine",), "alters what the combiner printed"),
    "ignore-map": Misbehaviour(("reduce",), "leaves out one map's output"),
    "swap-files": Misbehaviour(_ANY, "swaps its output for another after writing the receipt"),
    "forged-receipt": Misbehaviour(_ANY, "alters values, and signs the receipt with a key that is not its own"),
    "stale-receipt": Misbehaviour(_ANY, "hands in a receipt for an earlier job"),
    "hostile-file": Misbehaviour(_ANY, "vouches for a file that is made to upset its reader"),
    "hostile-path": Misbehaviour(_ANY, "leaves a link or a folder in place of its output"),
    "collude": Misbehaviour(_ANY, "alters the same values as every other worker in the drill"),
    "flip-bit": Misbehaviour(_ANY, "flips one bit of one value"),
}


class Drill(Value):
    workers: tuple[str, ...]
    misbehaviour: str = "alter"
    rate: float = 0.01
    """The share of rows that are tampered with. It is always at least one row."""
    stage: Stage | None = None

    def __post_init__(self) -> None:
        if isinstance(self.workers, str) or not self.workers:
            raise UsageError('A drill needs a list of the workers that are to misbehave, such as ["local-0"].')
        if self.misbehaviour not in MISBEHAVIOURS:
            raise UsageError(f"There is no drill named {self.misbehaviour!r}. Use one of {', '.join(MISBEHAVIOURS)}.")
        if not 0 < self.rate <= 1:
            raise UsageError(f"The drill's rate is {self.rate}; give a share above 0 and at most 1.")
        if self.target not in (stages := MISBEHAVIOURS[self.misbehaviour].stages):
            raise UsageError(f"The drill {self.misbehaviour} needs the stage {' or '.join(stages)}, not {self.stage}.")

    def __str__(self) -> str:
        words = MISBEHAVIOURS[self.misbehaviour].words
        return f"This is a drill: in the {self.target} stage, {' or '.join(self.workers)} {words}."

    @property
    def target(self) -> Stage:
        return self.stage or MISBEHAVIOURS[self.misbehaviour].stages[0]

    def check(self, recipe: Recipe, policy: "Policy | None") -> None:
        """Refuse a drill that could not happen in this job, or whose tampering could be published."""
        if self.target not in (*recipe.map_stages, recipe.last_stage):
            raise UsageError(f"The drill is for the {self.target} stage, which this job lacks. Choose another stage.")
        if self.misbehaviour == "wrong-partition" and recipe.reducers < 2:
            raise UsageError("The drill wrong-partition needs a job with at least two reducers.")
        if policy is None or policy.mode(self.target) == "off":
            raise UsageError(
                f"A drill tampers with real output, and nothing would catch that unless the {self.target} stage is "
                "audited and replayed. Turn the audit and its replays on, or leave the drill out."
            )
