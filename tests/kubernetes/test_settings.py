"""Configs that reach no cluster."""

import json

from support.harness import refusal


def test_a_kubeconfig_that_cannot_be_used_is_named(own, scratch):
    closed = {
        "current-context": "a",
        "contexts": [{"name": "a", "context": {"cluster": "a"}}],
        "clusters": [{"name": "a", "cluster": {"server": "https://127.0.0.1:1"}}],
    }
    (scratch / "closed").write_text(json.dumps(closed))
    (scratch / "garbled").write_text("{[")
    cases = {
        "missing": ("missing", "", "missing cannot be used: there is no such file"),
        "garbled": ("garbled", "", "garbled cannot be used"),
        "context": ("closed", 'context = "other"', "name other"),
        "closed": ("closed", "", "the cluster did not answer: Cannot connect to host 127.0.0.1:1"),
    }
    table = '[backends.{}]\ndriver = "kubernetes"\nkubeconfig = "{}"\n{}\n'
    own.configure("".join(table.format(name, scratch / file, more) for name, (file, more, _) in cases.items()))
    for backend in own.client.backends():
        assert cases[backend.name][2] in backend.capabilities.problem.detail
    assert refusal(own.client.create).subtype == "backend_down"
