"""Programs for another machine's own Python, 3.8 or later, before anything is installed there."""
