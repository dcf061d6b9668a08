"""`python -m wgvk` is the `wgvk` command."""

import sys

from wgvk.cli.main import main

sys.exit(main())
