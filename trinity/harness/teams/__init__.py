"""Teams: several models behind the interface of one, led by the coordinator or the Conductor."""
