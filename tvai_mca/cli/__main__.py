import sys

from tvai_mca.cli import main

sys.exit(main())
