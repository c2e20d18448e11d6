"""Games whose levels are generated from a seed."""
