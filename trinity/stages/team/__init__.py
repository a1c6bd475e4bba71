"""Training a team: the profile of its pool, the coordinator, the Conductor, and their sealed test."""
