"""DAPO: decoupled clipping and dynamic sampling (arXiv:2503.14476)."""
