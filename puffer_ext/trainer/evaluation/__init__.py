"""Playing a policy until its score is known."""
