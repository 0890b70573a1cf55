"""The paper's Pig script, step by step and in memory, sharing no code with dags/movies."""

import re
from collections import Counter
from fractions import Fraction
from pathlib import Path


def lines_of(path):
    return [line.decode(errors="replace") for line in Path(path).read_bytes().splitlines() if line.strip()]


def tokens(text):
    return re.findall("[0-9a-z]+'[a-z]+|[0-9a-z]+", text.lower())


def classifier(positive, negative):
    """Naive Bayes by its definition, in exact fractions."""
    classes = [list(filter(None, map(tokens, lines_of(path)))) for path in (positive, negative)]
    counts = [Counter(word for sentence in sentences for word in sentence) for sentences in classes]
    vocabulary = set(counts[0]) | set(counts[1])
    totals = [count.total() + len(vocabulary) for count in counts]

    def rating(tweet):
        chances = [Fraction(len(sentences)) for sentences in classes]
        for word in tokens(tweet):
            if word in vocabulary:
                chances = [
                    p * Fraction(n[word] + 1, total) for p, n, total in zip(chances, counts, totals, strict=True)
                ]
        return int(5 * chances[0] / sum(chances)) + 1

    return rating


def movie_ratings(tweets, titles, positive, negative, released_by=9999):
    """Each line of the result, with the tweets that it counts."""
    rating = classifier(positive, negative)
    films = [line.split("\t") for line in lines_of(titles)]
    names = [" ".join(tokens(title)) for title, year in films if int(year) <= released_by and len(tokens(title)) <= 3]
    groups = {}
    for line in lines_of(tweets):
        time, _, text = line.split("\t", 2)
        for name in names:
            if time[5:7] in ("11", "12") and f" {name} " in f" {' '.join(tokens(text))} ":
                groups.setdefault((name, rating(text)), []).append(line)
    return {
        f"{name}\t{stars}\t"
        + "\t".join(str(sum(line[5:7] == month for line in lines)) for month in ("11", "12")): lines
        for (name, stars), lines in groups.items()
    }
