"""The settings, where they come from, and the plugins that they select."""
