"""`python -m factorlens`."""

from factorlens.cli import main

raise SystemExit(main())
