"""Makes up for what Wine 8 lacks."""

import _winapi
import logging

del _winapi.CopyFile2  # it aborts; without it, shutil copies as it does elsewhere
# There is no Direct3D without a display, and wgpu says so.
logging.lastResort.addFilter(lambda record: "create_factory4" not in record.getMessage())
