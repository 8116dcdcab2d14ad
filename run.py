"""Trains a model, like `sct train`: python run.py --config=configs/fqga_double.py"""

from sct.cli import launch

if __name__ == "__main__":
    launch("train")
