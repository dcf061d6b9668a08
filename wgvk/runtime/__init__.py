"""Runs a Schedule on any memory: the one executor under graphs, models and the device."""
