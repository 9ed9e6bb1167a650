from qem_dask.codecs.base import field_count as field_count  # FORWARD
from qem_dask.codecs.base import tile_grid as tile_grid  # FORWARD
from qem_dask.codecs.constants import BLOCK_FRAMES as BLOCK_FRAMES  # FORWARD
from qem_dask.codecs.constants import LARGE_TILE as LARGE_TILE  # FORWARD
from qem_dask.codecs.constants import SMALL_TILE as SMALL_TILE  # FORWARD
from qem_dask.codecs.standard import frequencies as frequencies  # FORWARD
from qem_dask.codecs.standard import tile_totals as tile_totals  # FORWARD
