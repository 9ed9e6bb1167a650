"""From a source to a published and verified .qem. Start with convert.py."""
