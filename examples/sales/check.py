"""Accepts a summary only if its regions add up to its total."""

import json
import sys
from decimal import Decimal
from pathlib import Path

summary = json.loads(Path(sys.argv[1]).read_text())
regions = sum(map(Decimal, summary["revenue_by_region"].values()))
rounding = Decimal("0.005") * (len(summary["revenue_by_region"]) + 1)
if abs(regions - Decimal(summary["total"])) > rounding:
    sys.exit(f"the regions add up to {regions}, but the total is {summary['total']}")
print(f"the regions add up to {regions}")
