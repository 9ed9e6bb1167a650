"""Wine 8 aborts in CopyFile2. Without it, shutil copies as it does elsewhere."""

import _winapi

del _winapi.CopyFile2
