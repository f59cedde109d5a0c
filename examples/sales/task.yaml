# yaml-language-server: $schema=../../docs/task.schema.json
name: sales-summary
deliverable: Revenue per region, as JSON
sandbox: {template: base}
budget: 2m
reserve: 15s
inputs: [sales.csv, summarize.py, check.py]
stages:
  - name: transform
    run: python3 summarize.py sales.csv
    timeout: 30s
    effects: none
artifacts:
  - path: summary.json
    format: json
    schema:
      type: object
      required: [rows, total, revenue_by_region]
      properties:
        rows: {type: integer, minimum: 1}
    check: python3 check.py summary.json
cleanup: delete
