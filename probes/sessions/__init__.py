"""Joins the guard and the diagnosis for one engine: what an adapter starts with."""
