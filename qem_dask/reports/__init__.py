"""The reports that the public functions return, and their text.

Later versions may add fields, so fields are given by keyword only.
"""
