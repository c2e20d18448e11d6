"""Every option, the recipes, and how options are read and stored."""
