"""Tasks, episodes, sites, the model protocol, the task registry and the file format."""

__version__ = "0.3.0.dev0"  # here, so that no module imports the top level, which imports them all
