"""Reads what the kernels found, and makes a verdict and its records of each finding."""
