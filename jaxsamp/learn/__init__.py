"""Fitting models, tuning proposals, and inference on latent variables."""
