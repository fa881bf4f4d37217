"""The parts of benchmarks/run.py. The tests of whole networks take their models from here too."""
