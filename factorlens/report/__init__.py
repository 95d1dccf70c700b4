"""Tables to plots and HTML. Nothing here knows about models."""
