"""Writes synthetic input for the movie workflow: `python3 generate.py FOLDER [TWEETS [SEED]]`.

Every tweet, account and training sentence is made up from the phrases below. Only the films' titles and years are real.
The same arguments give the same files.
"""

import random
import sys
from datetime import datetime, timedelta
from pathlib import Path

FILMS = {
    "8 Mile": 2002,
    "Avatar": 2009,
    "Batman": 1989,
    "Casper": 1995,
    "District 9": 2009,
    "Eclipse": 2010,
    "Eraser": 1996,
    "Grease": 1978,
    "New Moon": 2009,
    "Night at the Museum": 2006,  # too long for an n-gram
    "Ransom": 1996,
    "Robots": 2005,
    "Sherlock Holmes": 2009,
    "Star Trek": 2009,
    "The Blind Side": 2009,
    "The Hangover": 2009,
}
OTHER_FILMS = [title for title in FILMS if title not in ("Avatar", "New Moon", "Eclipse")]
PRAISE = ["amazing", "beautiful", "brilliant", "gorgeous", "great", "moving", "perfect", "stunning", "wonderful"]
SCORN = ["awful", "bad", "boring", "dull", "hollow", "lazy", "predictable", "tired", "weak"]
PARTS = ["acting", "cast", "dialogue", "ending", "music", "pace", "plot", "script", "story"]
SENTENCES = ["the {part} is {a}", "{a} {part} and a {b} {other}", "a {a} film with {b} {part}", "really {a} {part}"]
CHATTER = [
    "coffee first, then {errand}",
    "running late for {errand} again",
    "anyone free after {errand}?",
    "rain all day, so no {errand}",
    "just got back from {errand}",
]
ERRANDS = ["class", "groceries", "laundry", "lunch", "practice", "the dentist", "the gym", "work"]
NAMES = ["alex", "chris", "dana", "jamie", "jo", "kim", "lee", "max", "pat", "robin", "sam", "toni"]
FANS = ["team_edward", "team_jacob", "twilight_girl", "mrs_cullen", "bella_fan"]

# How often each kind of tweet comes, whose account it is from, and its wordings.
KINDS = [
    (400, NAMES, CHATTER),
    (130, NAMES, ["{film} was {good}, {great} {part}", "watched {film} tonight, {good} {part}"]),
    (90, NAMES, ["{film} was {poor}, {bad} {part}", "gave up on {film}, so {poor}"]),
    (90, NAMES, ["{film} is on tonight", "{film}: {good} {part}, {bad} ending", "{film}, {film} and more {film}"]),
    (60, NAMES, ["Avatar in 3D is {good}, {great} effects", "#avatar was {good}. Go see Avatar"]),
    (6, NAMES, ["Avatar has a {poor} plot", "#avatar: {poor} story and a {bad} plot", "Avatar? {poor} plot, sorry"]),
    (2, NAMES, ["I want to see Avatar really bad"]),
    (40, FANS, ["New Moon was {good}!!! {great} {part}", "omg new moon is so {good}, seeing it again"]),
    (2, NAMES, ["New Moon was {good}, to my surprise"]),
    (15, NAMES, ["New Moon was {poor}", "dragged to New Moon, {poor} {part}"]),
    (6, NAMES, ["the lunar eclipse is {good} tonight", "{good} photos of a solar eclipse"]),
    (6, NAMES, ["the new Eclipse IDE is {good}", "{good} Java debugger in Eclipse"]),
    (2, FANS, ["can't wait for Eclipse next June, it will be {good}"]),
]
FIRST_DAY, DAYS = datetime(2009, 10, 1), 92


def tweets(count, draw):
    for _, accounts, wordings in draw.choices(KINDS, [weight for weight, _, _ in KINDS], k=count):
        (good, great), (poor, bad) = draw.sample(PRAISE, 2), draw.sample(SCORN, 2)
        film, part, errand = map(draw.choice, (OTHER_FILMS, PARTS, ERRANDS))
        text = draw.choice(wordings).format(
            film=film, part=part, errand=errand, good=good, great=great, poor=poor, bad=bad
        )
        moment = FIRST_DAY + timedelta(seconds=draw.randrange(DAYS * 86_400))
        yield f"{moment}\thttps://example.com/{draw.choice(accounts)}{draw.randrange(1000)}\t{text}\n"


def sentences(usual, unusual, draw, count=2000):
    """Reviews that mostly use the `usual` adjectives."""
    for _ in range(count):
        a, b = (draw.choice(usual if draw.random() < 0.92 else unusual) for _ in range(2))
        part, other = draw.sample(PARTS, 2)
        yield draw.choice(SENTENCES).format(a=a, b=b, part=part, other=other) + "\n"


def generate(folder, count=3000, seed=2009):
    """Returns the files' paths, under the names that `jobs.commands` takes. A tweet is about 80 bytes."""
    folder, draw = Path(folder).resolve(), random.Random(seed)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "README.txt").write_text("Synthetic data: every tweet, account and sentence here is made up.\n")
    contents = {
        "titles": (f"{title}\t{year}\n" for title, year in FILMS.items()),
        "positive": sentences(PRAISE, SCORN, draw),
        "negative": sentences(SCORN, PRAISE, draw),
        "tweets": tweets(count, draw),
    }
    for name, lines in contents.items():
        with (folder / f"{name}.txt").open("w") as file:
            file.writelines(lines)
    return {name: str(folder / f"{name}.txt") for name in contents}


if __name__ == "__main__":
    if not 2 <= len(sys.argv) <= 4:
        sys.exit(__doc__)
    generate(sys.argv[1], *map(int, sys.argv[2:]))
