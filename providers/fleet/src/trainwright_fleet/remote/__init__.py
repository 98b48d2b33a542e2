"""Programs that run on another machine before anything is installed there.

They must work with that machine's own Python, which may be as old as 3.8, and import only the standard library.
"""
