"""The build side: the only package that imports TVM. It imports no torch."""
