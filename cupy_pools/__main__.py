import sys

from cupy_pools._cli import main

if __name__ == "__main__":
    sys.exit(main())
