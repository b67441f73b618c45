"""Posteriors and evidence by particle methods."""
