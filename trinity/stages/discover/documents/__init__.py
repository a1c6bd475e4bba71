"""Finding documents, fetching them, and reading their text. Nothing here uses the ledger."""
