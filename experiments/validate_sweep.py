"""Scores a run's checkpoints, like `sct sweep`: python experiments/validate_sweep.py --help"""

from sct.cli import launch

if __name__ == "__main__":
    launch("sweep")
