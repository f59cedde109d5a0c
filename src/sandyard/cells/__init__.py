"""Stateful code execution, as plain commands. The `/v1` API and the E2B API share it.

Each call is one command, so request IDs, cursors and history hold for it. That command hands its request to a kernel
manager in the sandbox, which keeps an interpreter for each context, and prints the manager's answer as lines of JSON.
"""
