# yaml-language-server: $schema=../../docs/task.schema.json
# This cannot finish in its budget. It ends as `partial`, with the counts that it had by then.
name: prime-counts
deliverable: How many primes lie below each power of ten, as far as the time allows
budget: 8s
reserve: 3s
inputs: [count.py, check.py]
stages:
  - name: small
    run: python3 count.py 1 5
    timeout: 4s
  - name: large
    run: python3 count.py 6 15
    optional: true
  - name: table
    run: cat counts/*.json > all.jsonl
    optional: true
artifacts:
  - path: counts/*.json
    format: json
    check: python3 check.py counts/*.json
  - path: all.jsonl
    format: jsonl
    optional: true
