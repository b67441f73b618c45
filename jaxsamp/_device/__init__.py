"""Tuning for a device. Each trick has a plain twin, and a switch in `tricks.py`."""
