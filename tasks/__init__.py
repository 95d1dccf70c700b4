"""The built-in tasks. factorlens finds them through the `factorlens.tasks` entry points."""
