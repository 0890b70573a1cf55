"""Wording that the command, the pages and messages share."""


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


NO_ALARM = (
    "No alarm fired, so the drill tested nothing: its worker finished no task, or its misbehaviour left the output as "
    "it should be."
)
