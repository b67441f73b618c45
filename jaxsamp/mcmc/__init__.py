"""Markov chain kernels, and the loop that runs them."""
