import sys

from tileweld.cli import main

sys.exit(main())
