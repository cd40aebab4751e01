import sys

from turnspan._offline.cli import main

sys.exit(main())
