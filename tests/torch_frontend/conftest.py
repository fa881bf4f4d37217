import importlib.util
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))

collect_ignore_glob = [] if importlib.util.find_spec("torch") else ["test_*.py"]
