"""Reading task files, and splitting and ordering tasks."""
