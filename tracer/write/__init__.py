"""Writes records from inside a guarded process: the writer, its file and its flood limits."""
