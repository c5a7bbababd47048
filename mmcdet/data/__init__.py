"""Data sets, samples and the steps that they are drawn into."""
