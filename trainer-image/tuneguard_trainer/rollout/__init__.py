"""What comes before the loss when a model learns from its own answers: generating them, and scoring them."""
