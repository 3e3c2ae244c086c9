"""Rendering results. Nothing here computes one."""
