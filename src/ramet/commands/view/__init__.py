"""Reading a run: in a browser, as one file, or in the terminal. Nothing here imports torch."""
