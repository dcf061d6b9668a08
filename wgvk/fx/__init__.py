"""The front ends for `torch.export` and `torch.compile`."""
