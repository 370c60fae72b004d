"""Explains a fault to people. It reads verdicts, and never changes one."""
