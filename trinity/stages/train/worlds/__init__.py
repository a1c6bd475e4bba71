"""The Evolver designs worlds, the Creator builds them, and the host audits them."""
