"""`tuneguard report`: from an output folder to one HTML page."""
