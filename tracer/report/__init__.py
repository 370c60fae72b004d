"""Renders incidents as text, Markdown and JSON."""
