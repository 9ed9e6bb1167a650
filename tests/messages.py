"""Checks of the facts that a message names, which hold however it is worded."""

import re
from contextlib import contextmanager

import pytest


def unnamed(message, *facts):
    """List the facts that a message, error or warning lacks. A fact is not found within a word or number."""
    return [fact for fact in facts if not re.search(_pattern(str(fact)), str(message))]


def _pattern(fact):
    before = r"(?<![^\W_])" if fact[0].isalnum() else ""
    after = r"(?![^\W_])" if fact[-1].isalnum() else ""
    return before + re.escape(fact) + after


def assert_names(message, *facts):
    """Check that a message names each fact: a file, a value, or the flag that is the way out."""
    assert not unnamed(message, *facts), f"{unnamed(message, *facts)} not in: {message}"


@contextmanager
def raises_naming(kind, *facts):
    """Expect an error of this kind that names each fact."""
    with pytest.raises(kind) as raised:
        yield raised
    assert_names(raised.value, *facts)


def messages_of(caught, kind):
    """List the warnings of one kind. The garbage collector may add others at any time."""
    return [str(each.message) for each in caught if issubclass(each.category, kind)]


@contextmanager
def warns_naming(kind, *facts):
    """Expect a warning of this kind that names each fact."""
    with pytest.warns(kind) as caught:
        yield caught
    messages = messages_of(caught, kind)
    assert any(not unnamed(message, *facts) for message in messages), f"{facts} not in one of: {messages}"
