"""Task families, the tasks that are made from them, and the splits of their items."""
