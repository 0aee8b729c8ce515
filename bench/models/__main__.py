import sys

from bench.models.run import main

sys.exit(main())
