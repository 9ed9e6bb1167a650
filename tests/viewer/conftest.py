"""Fixtures: viewers and their tabs, which are closed after each test."""

from contextlib import ExitStack, closing

import faults
import pytest
from viewing import Tab, redirect_of, served


@pytest.fixture
def view(monkeypatch):
    """Starts a viewer of some scans, and returns a tab of it. With `beside`, another tab of that one's."""
    faults.swap(monkeypatch.setattr, "viewer's poll seconds", 0.02)

    def open_tab(*scans, beside=None, backend="cpu", **options):
        if beside:
            address = beside.address
        else:
            _, address = redirect_of(stack.enter_context(served(scans, backend=backend, **options)))
        return stack.enter_context(closing(Tab(address)))

    with ExitStack() as stack:
        yield open_tab
