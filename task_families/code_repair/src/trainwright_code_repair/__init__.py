"""A Trainwright task family: small Python projects with a planted bug."""
