"""`datetime, url, tweet` to `n-gram, rating, datetime, url` for each run of up to three words.

The rating, from 1 to 5, is the fifth in which a Naive Bayes classifier puts the chance that the tweet is positive.
"""

import math
import sys
from collections import Counter

from words import words_of

LONGEST_NGRAM = 3
# The log odds of the chances 0.2, 0.4, 0.6 and 0.8.
THRESHOLDS = [math.log(fifths / (5 - fifths)) for fifths in range(1, 5)]


def read_class(name):
    with open(name, encoding="utf-8", errors="replace") as file:  # noqa: PTH123
        sentences = [words for words in map(words_of, file) if words]
    return len(sentences), Counter(word for words in sentences for word in words)


def train():
    """The log odds before any word is seen, and what each word adds, with add-one smoothing."""
    (positives, positive), (negatives, negative) = read_class("positive.txt"), read_class("negative.txt")
    vocabulary = positive.keys() | negative.keys()
    scale = (sum(negative.values()) + len(vocabulary)) / (sum(positive.values()) + len(vocabulary))
    weights = {word: math.log(scale * (positive[word] + 1) / (negative[word] + 1)) for word in vocabulary}
    return math.log(positives / negatives), weights


def main():
    prior, weights = train()
    sys.stdin.reconfigure(errors="surrogateescape")
    sys.stdout.reconfigure(errors="surrogateescape")
    for line in sys.stdin:
        if not line.strip():
            continue
        datetime, url, tweet = line.split("\t", 2)
        words = words_of(tweet)
        odds = prior + sum(weights.get(word, 0) for word in words)
        rest = f"\t{1 + sum(odds >= threshold for threshold in THRESHOLDS)}\t{datetime}\t{url}\n"
        for size in range(1, LONGEST_NGRAM + 1):
            for start in range(len(words) - size + 1):
                sys.stdout.write(" ".join(words[start : start + size]) + rest)


main()
