"""One function over a grid, in local processes or on Slurm."""
