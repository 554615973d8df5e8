"""Plans, schedules and timelines, shown to people."""
