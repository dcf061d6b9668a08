"""The reader of XNNPACK delegates, whose nodes become calls of the registered operators."""
