"""Files and URLs: reading them, writing so that a crash loses nothing, and how systems differ."""
