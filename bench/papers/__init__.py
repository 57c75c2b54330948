"""Reproductions of the tables and figures of published papers."""
