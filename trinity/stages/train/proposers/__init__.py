"""The Explorer reads episodes, and picks or writes modules."""
