"""Workflows: declared graphs of tasks."""
