"""A job: its settings, its validation, the requests that train and evaluate it, and the runner that serves them."""
