"""Runs the command line, and then prints how many kernels the tuner searched."""

from unittest import mock

from ascforge.cli import main
from ascforge.compiler.fusion import tune

if __name__ == "__main__":
    with mock.patch.object(tune, "tune", wraps=tune.tune) as searches:
        try:
            main()
        finally:
            print(searches.call_count)
