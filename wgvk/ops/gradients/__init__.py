"""The gradients that PyTorch has no decomposition for, for training on the device."""
