"""Training of plane classifiers."""
