"""The classifier, its networks, and the machinery that runs them."""
