"""One episode: the agent, its workspace and tools, and its reward. `session.py` shows the whole episode in order."""
