"""Faster R-CNN with the weights of torchvision's, and heads that run on fixed-shape tensors."""
