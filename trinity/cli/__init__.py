"""Arguments in, progress and messages out."""
