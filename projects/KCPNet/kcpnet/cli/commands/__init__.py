"""One module per command. Its `run_command(args)` returns the exit status, or None for success."""
