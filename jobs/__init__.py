"""What users run. Ray lives here only."""
