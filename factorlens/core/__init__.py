"""Tasks, episodes, sites, the model protocol, the task registry and the file format."""
