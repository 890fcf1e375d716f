"""Entry point for `python -m insitu_train` and `torchrun -m insitu_train`."""

from insitu_train.cli import main

raise SystemExit(main())
