"""Predicts the memory of a job from its model's config, with no GPU and no weights."""
