"""Notices when a loss or a gradient stops being finite, and finds out where that began."""
