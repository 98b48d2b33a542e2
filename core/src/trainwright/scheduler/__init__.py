"""Gets requests served: the client that queues them, the worker that takes them to a provider, and budgets."""
