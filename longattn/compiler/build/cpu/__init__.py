"""From a function to a CPU library."""
