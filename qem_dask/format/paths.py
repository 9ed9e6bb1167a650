from qem_dask.format.source_files import ELSEWHERE as ELSEWHERE  # noqa: F401  # FORWARD
from qem_dask.format.source_files import file_name as file_name  # noqa: F401  # FORWARD
from qem_dask.format.source_files import location_of as location_of  # noqa: F401  # FORWARD
from qem_dask.format.source_files import private_names as private_names  # noqa: F401  # FORWARD
