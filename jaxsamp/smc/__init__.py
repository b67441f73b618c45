"""Sequential Monte Carlo: one step and one scan, for any Feynman-Kac model and collectors."""
