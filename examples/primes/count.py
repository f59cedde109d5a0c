"""Counts the primes below each power of ten from FIRST to LAST, and saves each count as soon as it has it."""

import json
import math
import sys
from pathlib import Path

SEGMENT = 1 << 20


def count_below(limit: int) -> int:
    small = [n for n in range(2, math.isqrt(limit) + 1) if all(n % d for d in range(2, math.isqrt(n) + 1))]
    total = 0
    for start in range(2, limit, SEGMENT):
        sieve = bytearray(b"\1") * min(SEGMENT, limit - start)
        for prime in small:
            first = max(prime * prime - start, -start % prime)
            sieve[first::prime] = bytes(len(range(first, len(sieve), prime)))
        total += sieve.count(1)
    return total


Path("counts").mkdir(exist_ok=True)
for power in range(int(sys.argv[1]), int(sys.argv[2]) + 1):
    line = json.dumps({"power": power, "primes": count_below(10**power)})
    Path("next").write_text(line + "\n")
    Path("next").rename(f"counts/{power:02}.json")  # so that a kill leaves no half of a file
    print(line, flush=True)
