"""Adds up revenue per region from a CSV of sales, and writes it to summary.json."""

import csv
import io
import json
import re
import sys
from collections import defaultdict
from decimal import Decimal
from pathlib import Path

NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?")


def read_rows(path: str) -> csv.DictReader:
    data = Path(path).read_bytes()
    text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    delimiter = max(",;\t", key=text.partition("\n")[0].count)
    rows = csv.DictReader(io.StringIO(text, newline=""), delimiter=delimiter, restval="")
    rows.fieldnames = [name.strip().lower() for name in rows.fieldnames or []]
    if missing := {"region", "units", "unit_price"} - set(rows.fieldnames):
        sys.exit(f"{path}: the first line must name the columns; missing: {', '.join(sorted(missing))}")
    return rows


def main(path: str) -> None:
    revenue: dict[str, Decimal] = defaultdict(Decimal)
    rows, count = read_rows(path), 0
    for row in rows:
        if not any(str(cell).strip() for cell in row.values()):
            continue
        region, units, price = (row[name].strip() for name in ("region", "units", "unit_price"))
        if not (region and NUMBER.fullmatch(units) and NUMBER.fullmatch(price)):
            sys.exit(f"{path}, line {rows.line_num}: give a region, and units and unit_price such as 3 and 19.99")
        revenue[region] += Decimal(units) * Decimal(price)
        count += 1
    summary = {
        "rows": count,
        "total": f"{sum(revenue.values()):.2f}",
        "revenue_by_region": {region: f"{amount:.2f}" for region, amount in sorted(revenue.items())},
    }
    Path("summary.json").write_text(json.dumps(summary, indent=2) + "\n")
    print(f"{count} sales in {len(revenue)} regions, {summary['total']} in all")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) == 2 else sys.exit("usage: summarize.py SALES.csv"))
