"""Write Trainwright's environments with verifiers, and use verifiers' tasksets as tasks."""
