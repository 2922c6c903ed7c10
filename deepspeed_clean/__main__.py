"""`python -m deepspeed_clean`."""

from .cli import main

raise SystemExit(main())
