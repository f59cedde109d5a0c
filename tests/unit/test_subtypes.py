"""The list of error subtypes, where mypy cannot check it."""

import ast
import re
import subprocess
import sys
from pathlib import Path
from typing import get_args

import sandyard
from sandyard.model.errors import ErrorInfo, error_from
from sandyard.model.sandbox import State
from sandyard.model.subtypes import Subtype, meanings
from sandyard.server.control.admission.policy import BackendRules
from sandyard.server.store.ledger import Allocation
from sandyard.tasks.records import TaskOutcome

SOURCE = Path(sandyard.__file__).parent


def test_each_subtype_is_listed_once_with_a_sentence():
    assert len(meanings()) == len(get_args(Subtype))
    assert [text for text in meanings().values() if not re.fullmatch(r"[A-Z].* .*\.", text)] == []


def test_subtypes_that_are_built_at_run_time_are_listed():
    kinds = "template", "snapshot", "dataset", "volume", "version", "image"
    built = {
        *(f"sandbox_{state}" for state in State),
        *(f"task_{outcome}" for outcome in get_args(TaskOutcome) if outcome != "succeeded"),
        *(f"{kind}_{problem}" for kind in kinds for problem in ("not_found", "in_use")),
        *BackendRules.model_fields,
        *Allocation.__annotations__,
    }
    for script in (SOURCE / "cells" / "inside").glob("*.py"):
        built.update(re.findall(r'Error\("[A-Z_]+", "(\w+)"', script.read_text()))
    assert built - meanings().keys() == set()


def test_membership_tests_name_only_listed_subtypes():
    """mypy accepts `subtype in (...)` if any one member is right."""
    named = set()
    for path in SOURCE.rglob("*.py"):
        if not re.search(r"subtype (not )?in ", text := path.read_text()):
            continue
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Compare) and getattr(node.left, "attr", None) == "subtype":
                named.update(each.value for each in ast.walk(node.comparators[0]) if isinstance(each, ast.Constant))
    assert named and named - meanings().keys() == set()


def test_a_client_accepts_a_subtype_that_it_does_not_know():
    info = ErrorInfo.model_validate({"code": "CONFLICT", "subtype": "from_the_future", "message": "no"})
    assert error_from(info).subtype == "from_the_future"


def test_a_client_does_not_load_the_list():
    code = "import sys; from sandyard import Client; sys.exit('sandyard.model.subtypes' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
