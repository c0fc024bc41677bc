"""What asyncrl is measured against."""
