"""Generated cases: new cases for the real environment, written by the Creator and audited by the host."""
