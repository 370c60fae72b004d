"""Brings verdicts to the scheduler from the ranks whose output the engine discards."""
