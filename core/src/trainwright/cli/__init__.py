"""The command line. Each command has a module of its own name, which parses, calls the library and prints."""
