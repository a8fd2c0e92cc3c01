"""Certificates: bounds on a network over everything that an image can reach."""
