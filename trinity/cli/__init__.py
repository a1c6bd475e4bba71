"""The `trinity` command. `app.py` declares every command, and the other files carry them out."""
