"""Finding an acquisition's frames, scan shape, mask and calibration, and reading the frames."""
