from qem_dask.sources.source import Local as Local  # noqa: F401  # FORWARD
from qem_dask.sources.source import Reader as Reader  # noqa: F401  # FORWARD
from qem_dask.sources.source import ReferenceReader as ReferenceReader  # noqa: F401  # FORWARD
from qem_dask.sources.source import UNIT_COUNTS as UNIT_COUNTS  # noqa: F401  # FORWARD
from qem_dask.sources.source import frames_at as frames_at  # noqa: F401  # FORWARD
from qem_dask.sources.source import serpentine_order as serpentine_order  # noqa: F401  # FORWARD
