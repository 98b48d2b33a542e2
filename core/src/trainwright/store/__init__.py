"""The home: one SQLite database, with readable folders beside it."""
