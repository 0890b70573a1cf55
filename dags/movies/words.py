"""What a word is, for tweets, titles and training sentences alike."""

import re

_WORD = re.compile(r"[a-z0-9]+(?:'[a-z]+)?")


def words_of(text):
    return _WORD.findall(text.lower())
