"""The command line. Commands import torch and Prefect only once they need them."""
