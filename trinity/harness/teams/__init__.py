"""Several models behind the interface of one: the coordinator, the Conductor, and plain ways to compare them with."""
