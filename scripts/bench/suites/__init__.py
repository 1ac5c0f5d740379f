"""One file per suite. `harness` says what a suite looks like."""
