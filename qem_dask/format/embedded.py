from qem_dask.format.source_files import EmbeddedFile as EmbeddedFile  # noqa: F401  # FORWARD
from qem_dask.format.source_files import LARGEST_FILE as LARGEST_FILE  # noqa: F401  # FORWARD
from qem_dask.format.source_files import PARTS as PARTS  # noqa: F401  # FORWARD
from qem_dask.format.source_files import embedded_files as embedded_files  # noqa: F401  # FORWARD
