"""Hash-chained events and content-addressed artifacts in DuckDB."""
