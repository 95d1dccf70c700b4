"""What every analysis is made of: plans, edits, the runner, metrics, the scan and results."""
