"""Finding documents, fetching them, and reading their text. It knows no ledger."""
