import sys

from tensorkiln.cli.main import main

sys.exit(main())
