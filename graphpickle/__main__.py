"""`python -m graphpickle`."""

import sys

from graphpickle.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
