"""Deciding whether a candidate gives the reference's boxes."""
