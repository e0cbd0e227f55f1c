"""Runs, tasks, optimisation and checkpoints."""
