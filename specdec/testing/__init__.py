"""Helpers for testing drafters."""
