"""Stateful code execution, as plain commands. The SDK and the E2B API share it.

Each call is one command, so request IDs, cursors and history hold for it. That command hands its request to a hub in
the sandbox, which keeps an interpreter for each context, and prints what the hub answers as lines of JSON.
"""
