"""Prints the words on stdin, the most frequent first."""

import re
import sys
from collections import Counter


def count(text: str) -> list[tuple[str, int]]:
    words = Counter(re.findall(r"\w+(?:'\w+)*", text.casefold()))
    return sorted(words.items(), key=lambda pair: (-pair[1], pair[0]))


def main() -> None:
    for word, times in count(sys.stdin.read()):
        print(times, word)
