"""Reads trace files and logs, and joins their records into incidents."""
