"""Messages are in the words of someone who runs a microscope."""

import ast
from pathlib import Path

from project.manual import JARGON

import qem_dask


def phrases_in(source):
    """Return a module's strings of several words, but for docstrings."""
    nodes = list(ast.walk(ast.parse(source)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    values = (node.value for node in nodes if isinstance(node, ast.Constant) and node not in docstrings)
    return [value for value in values if isinstance(value, str) and " " in value]


def test_no_message_has_jargon():
    sources = (path.read_text("utf-8") for path in Path(qem_dask.__file__).parent.rglob("*.py"))
    phrases = [phrase for source in sources for phrase in phrases_in(source)]
    assert any("is damaged" in phrase for phrase in phrases)
    assert list(filter(JARGON.search, phrases)) == []
