"""Training: the objectives, one step, and the loop around it."""
