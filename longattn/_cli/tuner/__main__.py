"""The entry point of the tuner's measuring children."""

import json
import os
import sys

from longattn._cli.tuner import measure

if __name__ == "__main__":
    measure.main(measure.Order(**json.loads(sys.argv[1])))
    # torch aborts a process that ends in order while autograd's thread for a GPU frees a graph.
    os._exit(0)
