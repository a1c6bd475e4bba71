"""The types of what ledgers store. Stages write them, and reports read them."""
