"""What is known of a scan besides its counts: axes, calibration, specimen, and what a user says of it."""
