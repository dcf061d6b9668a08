"""The PyTorch front end. No other part of wgvk imports torch."""
