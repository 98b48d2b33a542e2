"""The error for a sandbox that cannot start."""


class SandboxUnavailable(Exception):
    """This machine cannot confine agent code, or lacks a library that the code was promised."""
