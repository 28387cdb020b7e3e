"""Run an example from the repository's root: `python -m examples.NAME --help`."""
