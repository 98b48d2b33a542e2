"""The records of episodes and of outer steps. The store saves them, and the layers above it produce them."""
