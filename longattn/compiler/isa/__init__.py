"""What differs between instruction sets: threads, vectors and tensor cores."""
