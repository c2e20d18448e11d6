"""Where options become live objects, in this process or on Ray."""
