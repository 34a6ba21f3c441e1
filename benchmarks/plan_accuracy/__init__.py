"""Compares `tuneguard plan` with the peaks of real training."""
