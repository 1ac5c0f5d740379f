"""From an ordinary TVM function, written in TE or TVMScript, to one that the build can compile."""
