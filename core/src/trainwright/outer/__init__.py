"""The outer loop, which trains the agent: a run, its steps, its checkpoints and its metrics."""
