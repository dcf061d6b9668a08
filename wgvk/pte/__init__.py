"""The front end for ExecuTorch's .pte files. It needs neither torch nor executorch."""
