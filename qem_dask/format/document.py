from qem_dask.format.envelope import Body as Body  # noqa: F401  # FORWARD
from qem_dask.format.envelope import DATE_KEY as DATE_KEY  # noqa: F401  # FORWARD
from qem_dask.format.envelope import Description as Description  # noqa: F401  # FORWARD
from qem_dask.format.envelope import LATEST_BODY_OFFSET as LATEST_BODY_OFFSET  # noqa: F401  # FORWARD
from qem_dask.format.envelope import NARROWING_OPERATIONS as NARROWING_OPERATIONS  # noqa: F401  # FORWARD
from qem_dask.format.envelope import body_offset_bound as body_offset_bound  # noqa: F401  # FORWARD
from qem_dask.format.envelope import compose_document as compose_document  # noqa: F401  # FORWARD
