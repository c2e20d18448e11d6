"""What a run leaves on disk and shows in the terminal."""
