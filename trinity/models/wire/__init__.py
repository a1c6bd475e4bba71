"""The three HTTP protocols that agents and models speak, read and written without losing unknown fields."""
