"""Runs an agent's code in a confined process.

`host` is the trusted side, and `guest` is the program inside the confined process. Like `rollout`, this package uses
only the standard library and relative imports.
"""
