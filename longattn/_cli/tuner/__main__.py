"""The entry point of the tuner's measuring children."""

import json
import sys

from longattn._cli.tuner import measure

if __name__ == "__main__":
    measure.main(measure.Order(**json.loads(sys.argv[1])))
