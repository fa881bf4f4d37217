"""Merges the plans of neighbouring ops into kernels, and tunes each kernel."""
