"""`python -m puffer_ext.cli`, for an environment whose scripts are not on PATH."""

import sys

from puffer_ext.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
