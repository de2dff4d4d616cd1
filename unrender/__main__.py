import sys

from unrender.cli import main

sys.exit(main())
