"""Keeps the code small enough to hold. import-linter holds the layers."""

import ast
import re
from pathlib import Path

import thinwire

FILES = sorted(Path(thinwire.__file__).parent.rglob("*.py"))


def fields(kind):
    declared = {node.target.id for node in kind.body if isinstance(node, ast.AnnAssign)}
    return declared | {
        node.attr
        for node in ast.walk(kind)
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if isinstance(node.value, ast.Name) and node.value.id == "self"
    }


def test_no_class_has_more_than_a_dozen_fields():
    classes = (node for file in FILES for node in ast.walk(ast.parse(file.read_text("utf-8"))))
    sizes = {node.name: len(fields(node)) for node in classes if isinstance(node, ast.ClassDef)}
    assert sizes["Config"] == 12
    assert {name: size for name, size in sizes.items() if size > 12} == {}


def test_pytorchs_private_names_are_all_in_hooks():
    private = re.compile(r"\b(?:torch|dist|nn)(?:\.\w+)*\._[a-zA-Z]\w*")
    found = {file: private.findall(file.read_text("utf-8")) for file in FILES}
    assert {file.parent.name for file, names in found.items() if names} == {"hooks"}
