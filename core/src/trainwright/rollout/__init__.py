"""Messages, tools, tool-call formats, the environment interface and the rollout loop.

This package and `sandbox` use only the standard library and relative imports. An exported job carries a copy of both,
so that it runs where Trainwright is not installed.
"""
