"""Gives up a node that will not come back. This runs inside a transaction."""

from dataclasses import replace

from sqlalchemy import Connection

from sandyard.model.errors import ErrorCode, SandyardError, invalid
from sandyard.model.sandbox import Cleanup, Failure, FailureCategory, State
from sandyard.server.control import dataset_work, transitions
from sandyard.server.control.errors import not_found
from sandyard.server.control.idempotency import RequestContext
from sandyard.server.store import datasets, nodes, pooled, sandboxes
from sandyard.server.store.database import own_node
from sandyard.server.store.nodes import Node


def _find(db: Connection, reference: str) -> Node:
    found = [node for node in nodes.everyone(db).values() if reference in (node.id, node.name)]
    if not found:
        raise not_found("node_not_found", f"there is no node {reference[:80]!r}", "sandyard server status")
    if len(found) > 1:
        raise invalid(f"{len(found)} nodes are named {reference}; give an ID: {', '.join(node.id for node in found)}")
    if found[0].alive:
        raise SandyardError(ErrorCode.CONFLICT, "node_alive", f"{reference} is up; stop its server first")
    return found[0]


def remove_node(db: Connection, context: RequestContext, reference: str) -> None:
    """Remove a node. Nobody can inspect its machine, so the caller's word stands for the cleanup, and events say so."""
    who = context.caller.owner
    node = _find(db, reference)
    failure = Failure(category=FailureCategory.INFRASTRUCTURE_ERROR, message=f"its server {node.name} is gone for good")
    for held in (held for held in sandboxes.held_by(db, node.id) if held.pinned):
        sandboxes.hand_over(db, replace(held, node=own_node(db), holder="", epoch=held.epoch + 1))
        transitions.end(db, held.id, State.FAILED, failure.message, failure=failure)
        message = f"not seen; {who} says that its machine is gone"
        record = transitions.note_cleanup(db, held.id, Cleanup.CONFIRMED, message, None)
        for state in ("awaiting_decision", "committing", "discarding"):
            record = dataset_work.move(db, record, state, "discarded", lambda _: {"problem": failure.message})
    datasets.drop_node(db, node.id)
    pooled.drop_node(db, node.id)
    nodes.forget(db, node)
    context.record(db)
