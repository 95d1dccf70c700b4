"""Running the same episodes many times under interventions, as cheaply as the model allows."""
