"""CPU schedules, one algorithm a file."""
