"""What the build side and the run side agree on. Standard library only."""
