"""Data augmentation for grayscale ultrasound images and their boxes."""
