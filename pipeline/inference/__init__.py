"""Test-time augmentation (TTA), batched detection and box fusion.

Only `predictor`, `batching`, `transforms` and `visualization` import torch.
"""
