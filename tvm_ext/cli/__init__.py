"""The `tvm-ext` command: a module for each subcommand."""
