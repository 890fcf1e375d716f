"""The `insitu` command. `parser.py` declares every subcommand, whose module is imported only when it runs."""
