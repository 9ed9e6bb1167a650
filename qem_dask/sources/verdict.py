from qem_dask.metadata.verdict import ENDING as ENDING  # noqa: F401  # FORWARD
from qem_dask.format.envelope import body_digest as body_digest  # noqa: F401  # FORWARD
from qem_dask.metadata.verdict import Verdict as Verdict  # noqa: F401  # FORWARD
from qem_dask.storage.output import verdict_path as verdict_path  # noqa: F401  # FORWARD
from qem_dask.sources.qem import known_omissions as known_omissions  # noqa: F401  # FORWARD
from qem_dask.sources.qem import was_verified as was_verified  # noqa: F401  # FORWARD
