"""The command line: its commands, flags and shell completion."""
