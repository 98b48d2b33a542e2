"""Serve Trainwright's episodes to coding agents over MCP."""
