"""`python -m gdjax` is the `gdjax` command."""

from gdjax.cli import main

raise SystemExit(main())
