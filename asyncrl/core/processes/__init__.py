"""Worker processes: starting them, watching them and ending them."""
