"""`ramet export`: a run's weights, and its episodes for other trainers."""
