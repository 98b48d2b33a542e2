"""The outer loop: its trainer's protocol, a run, and the run's steps and checkpoints."""
