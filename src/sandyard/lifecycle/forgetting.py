"""Gives up a node that will not come back. This runs inside a transaction."""

from dataclasses import replace

from sqlalchemy import Connection

from sandyard.lifecycle import transitions, work
from sandyard.lifecycle.requests import Change
from sandyard.model.errors import ErrorCode, Hint, SandyardError, invalid
from sandyard.model.files import Changed
from sandyard.model.sandbox import Cleanup, Failure, FailureCategory, State
from sandyard.store import datasets, nodes, sandboxes, spares
from sandyard.store.database import own_node
from sandyard.store.nodes import Node


def _find(db: Connection, reference: str) -> Node:
    found = [node for node in nodes.everyone(db).values() if reference in (node.id, node.name)]
    if not found:
        hint = Hint(action="list", command="sandyard server status")
        raise SandyardError(ErrorCode.NOT_FOUND, "node_not_found", f"there is no node {reference[:80]!r}", hint=hint)
    if len(found) > 1:
        raise invalid(f"{len(found)} nodes are named {reference}; give an ID: {', '.join(node.id for node in found)}")
    if found[0].alive:
        raise SandyardError(ErrorCode.CONFLICT, "node_alive", f"{reference} is up; stop its server first")
    return found[0]


def forget(db: Connection, change: Change, reference: str) -> Changed:
    """Nobody can look at its machine, so the caller's word stands for the cleanup, and the events say so."""
    intent, who = change.intent("node forget", reference), change.caller.owner
    if intent.earlier(db):
        return Changed(request_id=change.request_id, replayed=True)
    node = _find(db, reference)
    failure = Failure(category=FailureCategory.INFRASTRUCTURE_ERROR, message=f"its server {node.name} is gone for good")
    for held in (held for held in sandboxes.held_by(db, node.id) if held.pinned):
        sandboxes.hand_over(db, replace(held, node=own_node(db), holder="", epoch=held.epoch + 1))
        transitions.end(db, held.id, State.FAILED, failure.message, failure=failure)
        record = transitions.note_cleanup(
            db, held.id, Cleanup.CONFIRMED, f"not seen; {who} says that its machine is gone", None
        )
        for state in ("awaiting_decision", "committing", "discarding"):
            record = work.move(db, record, state, "discarded", lambda _: {"problem": failure.message})
    datasets.give_up_node(db, node.id)
    spares.give_up_node(db, node.id)
    nodes.forget(db, node)
    intent.record(db, None, "done")
    return Changed(request_id=change.request_id, replayed=False)
