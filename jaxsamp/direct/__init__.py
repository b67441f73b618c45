"""Samplers whose draws are independent: inverse transform, rejection and importance."""
