"""Which stage reads what; running, resuming and replaying stages; checks and estimates before a run."""
